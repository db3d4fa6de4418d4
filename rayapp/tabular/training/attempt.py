"""One attempt at training a table model, on one worker: build the trainer, resume, and run the loop."""

import os

import torch

from rayapp.cluster import Worker
from rayapp.data.permutation import key_of
from rayapp.objectives.base import MicroBatching
from rayapp.recipe import Train
from rayapp.recipe.schedule import Schedule
from rayapp.runs.events import Started
from rayapp.tabular.data.batches import held_out_batches, training_batches
from rayapp.tabular.model.network import Network
from rayapp.tabular.training.job import TableJob
from rayapp.tabular.training.objective import TableLoss
from rayapp.tabular.training.reporter import EpochReporter
from rayapp.training import checkpoints, hardware, loop
from rayapp.training.group import WorkerGroup, joined
from rayapp.training.monitoring import Monitor
from rayapp.training.optimizer import Optimizer
from rayapp.training.parallel import Replicated
from rayapp.training.saver import Saver, Unsaved
from rayapp.training.trainer import Trainer


def attempt(job: TableJob, worker: Worker) -> bool | None:
    """Train from the newest checkpoint. Returns None if the workers were asked to stop before the end."""
    if worker.device != "cpu":  # A GPU otherwise adds up scattered gradients in any order.
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True, warn_only=True)
    with (
        joined(worker, job.gpu_memory_limit, threads=job.threads) as group,
        hardware.memory_errors_explained(0),
    ):
        return _train(job, worker, group) or None


def _train(job: TableJob, worker: Worker, group: WorkerGroup) -> bool:
    config, splits, stored = job.config.trainer, job.data.splits, job.folder.checkpoints(keep=1)
    settings = Train.model_construct(**config.as_train_section(job.rows))  # A rate of 0 is allowed here.
    network = _initial_network(job)
    group.barrier("made")
    reporter = EpochReporter(job, network, worker, group)

    objective = TableLoss(network, job.eval_batch_size, reporter.observe)
    objective.extra_state |= reporter.best
    parallel = Replicated(group)
    parallel.take(objective)
    objective.train()
    optimizer = Optimizer(objective, [], settings, torch.float32, group)
    rows = -(-settings.max_batch_size // group.size)
    micro_batching = MicroBatching(group, settings.max_batch_size, rows, rows)
    trainer = Trainer(objective, parallel, optimizer, micro_batching, job.seed, None)

    checkpoint = worker.broadcast(stored.newest() if worker.rank == 0 else None)
    position = checkpoints.load(checkpoint.uri, trainer.state()) if checkpoint else checkpoints.Position()
    reporter.start(position.step)
    steps = position.step if reporter.converged() else config.steps(job.rows)
    if group.rank == 0:
        stored.remove_unfinished()
        description = _description(network, group, settings)
        worker.post(Started(position.step, steps, description, trainer.micro_batch_size))

    seed, share = job.seed if config.should_shuffle else None, (group.rank, group.size)
    batches = training_batches(splits["training"], settings.max_batch_size, seed, position.step + 1, *share)
    held_out = held_out_batches(splits, *share)
    saver = Saver(trainer.state, group, stored, reporter) if job.saves_checkpoints else Unsaved()
    monitor = Monitor.without_history(Schedule(settings, steps), position.step)
    position, _ = loop.train(trainer, batches, held_out, reporter, saver, monitor, position)
    reporter.finish()
    return position.step >= steps or reporter.converged()


def _initial_network(job: TableJob) -> Network:
    torch.manual_seed(key_of(job.seed, "weights"))
    # A checkpoint lacks the frozen weights, which a resumed run has in its own model.
    saved = job.folder if job.folder.has_weights() and job.folder.has_checkpoint() else job.initial_weights
    network = Network(job.config, job.data.metadata, pretrained=not saved)
    for name, decoder in network.decoders.items():
        decoder.init_bias_to_mean(job.data.splits["training"].columns[name])
    if saved:
        network.load(saved)
    return network


def _description(network: Network, group: WorkerGroup, settings: Train) -> str:
    trained = sum(weight.numel() for weight in network.parameters() if weight.requires_grad)
    workers = f"{group.size} {'GPU' if group.device.type == 'cuda' else 'CPU'} worker{'s' * (group.size > 1)}"
    return f"{trained:,} parameters, {workers}, {settings.max_batch_size} rows a step"
