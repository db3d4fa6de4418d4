# An autoscaling cluster on AWS: `ray up cluster.yaml`, from a clone. docs/clusters.md has the steps.
# Only the head runs all the time. Tokenizing adds CPU nodes and training adds spot GPU nodes.
cluster_name: rayapp
max_workers: 16
upscaling_speed: 4.0
idle_timeout_minutes: 5
auth_mode: token  # `ray up` gives the cluster this machine's token.

provider:
  type: aws
  region: us-west-2
  availability_zone: us-west-2a  # One only: gradients that cross zones are slow, and paid for by the gigabyte.
  cache_stopped_nodes: false  # Spot instances cannot be stopped, and idle disks cost money.
  # Ray's own security group lets in SSH and the cluster's nodes, and nothing else.

auth:
  ssh_user: ubuntu

docker:
  image: rayproject/ray:2.61.0-py311-cpu  # torch's wheels bring their own CUDA libraries.
  container_name: ray
  run_options: ["--ulimit nofile=65536:65536"]  # Ray keeps several connections to each process.
  # `ray job stop` otherwise kills a job after 3 s, too soon for a checkpoint.
  head_run_options: ["--env RAY_JOB_STOP_WAIT_TIME_S=300"]
  worker_run_options:
    - --env NVIDIA_VISIBLE_DEVICES=all --env NVIDIA_DRIVER_CAPABILITIES=compute,utility
    - --ulimit memlock=-1 --ipc=host

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}  # It runs the drivers, and no task that could starve them.
    node_config:
      InstanceType: m6i.2xlarge
      # The region's newest Deep Learning Base AMI, which EC2 looks up. Ray's default has too old a driver for torch.
      ImageId: &image resolve:ssm:/aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id
      BlockDeviceMappings: &disk
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 300, VolumeType: gp3}}
      IamInstanceProfile: &profile {Name: rayapp}  # With the policy in jobs/iam_nodes.json.
  tokenizer:
    min_workers: 0
    max_workers: 8
    resources: {CPU: 32}
    node_config:
      InstanceType: c6i.8xlarge
      ImageId: *image
      InstanceMarketOptions: {MarketType: spot}
      BlockDeviceMappings: *disk
      IamInstanceProfile: *profile
  trainer:
    min_workers: 0
    max_workers: 8
    resources: {GPU: 4, CPU: 0}  # Workers reserve only GPUs. With no CPU, tokenizing never starts this type.
    node_config:
      InstanceType: g6e.12xlarge  # Four L40S of 48 GB.
      ImageId: *image
      InstanceMarketOptions: {MarketType: spot}
      BlockDeviceMappings: *disk
      IamInstanceProfile: *profile
  # Off, since a run takes whichever GPUs it can get. For one such node, set max_workers to 1 here and to 0 above.
  # Several need EFA, whose interfaces name your own subnet: jobs/efa_cluster.py adds them to this type.
  h100:
    min_workers: 0
    max_workers: 0
    resources: {GPU: 8, CPU: 0}
    node_config:
      InstanceType: p5.48xlarge  # Eight H100 of 80 GB, and 32 network cards.
      ImageId: *image
      InstanceMarketOptions: {MarketType: spot}
      BlockDeviceMappings: *disk
      IamInstanceProfile: *profile

file_mounts:
  /home/ray/rayapp: .
rsync_exclude: ["**/.git", "**/.git/**"]
rsync_filter: [".gitignore"]

setup_commands:
  - sudo apt-get update -qq && sudo apt-get install -qq -y g++ curl  # torch.compile needs a compiler.
  # The autoscaler needs boto3, and the image's own does not fit the botocore that s3fs needs.
  - pip install --quiet --constraint /home/ray/rayapp/constraints.txt '/home/ray/rayapp[s3]' boto3
head_setup_commands: []  # Ray's default installs boto3 again, without the constraints.

head_start_ray_commands:
  - ray stop
  # The dashboard runs whatever it is sent, so it is reached only through `ray dashboard`'s SSH tunnel.
  - ulimit -n 65536; ray start --head --port=6379 --dashboard-host=127.0.0.1 --autoscaling-config=~/ray_bootstrap_config.yaml

worker_start_ray_commands:
  - ray stop
  - ulimit -n 65536; ray start --address=$RAY_HEAD_IP:6379
  - RAY_ADDRESS=$RAY_HEAD_IP:6379 nohup bash /home/ray/rayapp/jobs/spot_notice.sh > /tmp/spot_notice.log 2>&1 &
