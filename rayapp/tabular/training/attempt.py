"""One attempt at training a table model, on one worker: a module, an objective and batches for the loop."""

import os

import torch

from rayapp.cluster import Worker
from rayapp.data.order.permutation import key_of
from rayapp.objectives.base import MicroBatching
from rayapp.recipe import Train
from rayapp.runs.events import Started
from rayapp.tabular.data.batches import held_out_batches, training_batches
from rayapp.tabular.model.network import Network
from rayapp.tabular.training.epochs import EpochReporter
from rayapp.tabular.training.job import TableJob
from rayapp.tabular.training.objective import TableLoss
from rayapp.training import checkpoints, hardware, loop
from rayapp.training.group import WorkerGroup, join
from rayapp.training.optimizer import Optimizer
from rayapp.training.parallel import Replicated
from rayapp.training.saver import Saver, Unsaved
from rayapp.training.trainer import Trainer


def attempt(job: TableJob, batches: str, worker: Worker) -> bool | None:
    """From the newest checkpoint. None if the workers were asked to stop before the end."""
    device = hardware.claim(worker.device, job.threads or worker.threads, job.gpu_memory_limit, False)
    if device.type == "cuda":  # Sums by index are otherwise made in any order.
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True, warn_only=True)
    with (
        join(worker.rank, worker.workers, device, worker.host, worker.broadcast, always=False) as group,
        hardware.memory_faults_explained(0),
    ):
        return _train_in(group, job, batches, worker) or None


def _train_in(group: WorkerGroup, job: TableJob, digest: str, worker: Worker) -> bool:
    trainer, splits = job.config.trainer, job.data.splits
    settings = Train.model_construct(**trainer.as_train_section(job.rows))  # A rate of 0 is allowed here.
    network = _first_network(job)
    group.barrier("made")
    rounds = EpochReporter(job, digest, network, worker, group)
    learner = _learner(job, settings, network, rounds, group)

    stored = job.folder.checkpoints
    checkpoint = worker.broadcast(stored.newest() if worker.rank == 0 else None)
    position = checkpoints.load(checkpoint.uri, learner.state()) if checkpoint else checkpoints.Position()
    rounds.resume(position.step)
    steps = position.step if rounds.converged() else trainer.steps(job.rows)
    if group.rank == 0:
        stored.remove_unfinished()
        worker.post(
            Started(position.step, steps, _description(network, group, settings), learner.micro_batch_size)
        )

    seed = job.seed if trainer.should_shuffle else None
    batches = training_batches(
        splits["training"], settings.batch_size, seed, position.step + 1, group.rank, group.size
    )
    held_out = held_out_batches(splits, group.rank, group.size)
    saver = Saver(learner.state, group, stored, rounds) if job.checkpoints else Unsaved()
    position, _ = loop.train(learner, batches, held_out, rounds, saver, settings, position, steps)
    rounds.conclude()
    return position.step >= steps or rounds.converged()


def _first_network(job: TableJob) -> Network:
    torch.manual_seed(key_of(job.seed, "weights"))
    # A checkpoint lacks the frozen weights, which a resumed run has in its own model.
    saved = job.folder if job.folder.has_weights() and job.folder.has_checkpoint() else job.first_weights
    network = Network(job.config, job.data.metadata, pretrained_weights=not saved)
    for name, decoder in network.decoders.items():
        decoder.start_from_mean(job.data.splits["training"].columns[name])
    if saved:
        network.load(saved)
    return network


def _learner(
    job: TableJob, settings: Train, network: Network, rounds: EpochReporter, group: WorkerGroup
) -> Trainer:
    config, parallel = job.config, Replicated(group)
    objective = TableLoss(
        network, config.output_features, config.trainer.rows_per_evaluation(job.rows), rounds.observe
    )
    objective.kept |= rounds.best
    parallel.take(objective)
    objective.train()
    optimizer = Optimizer(objective, [], settings, torch.float32, group)
    rows = -(-settings.batch_size // group.size)
    return Trainer(
        objective,
        parallel,
        optimizer,
        MicroBatching(group, settings.batch_size, rows, rows),
        job.seed,
        None,
    )


def _description(network: Network, group: WorkerGroup, settings: Train) -> str:
    trained = sum(weight.numel() for weight in network.parameters() if weight.requires_grad)
    workers = f"{group.size} {'GPU' if group.device.type == 'cuda' else 'CPU'} worker{'s' * (group.size > 1)}"
    return f"{trained:,} parameters, {workers}, {settings.batch_size} rows a step"
