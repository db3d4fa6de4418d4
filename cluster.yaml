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
  cache_stopped_nodes: false  # Spot instances cannot be stopped, and idle disks cost money.
  # Ray's own security group lets in SSH and the cluster's nodes, and nothing else.

auth:
  ssh_user: ubuntu

docker:
  image: rayproject/ray:2.61.0-py311-cpu  # torch's wheels bring their own CUDA libraries.
  container_name: ray
  # `ray job stop` otherwise kills a job after 3 s, too soon for a checkpoint.
  head_run_options: ["--env RAY_JOB_STOP_WAIT_TIME_S=300"]
  worker_run_options:
    - --env NVIDIA_VISIBLE_DEVICES=all --env NVIDIA_DRIVER_CAPABILITIES=compute,utility
    - --ulimit nofile=65536:65536 --ulimit memlock=-1 --ipc=host

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}  # It runs the drivers, and no task that could starve them.
    node_config:
      InstanceType: m6i.2xlarge
      # Set this to your region's Deep Learning Base AMI. Ray's default has too old a driver for torch.
      ImageId: &image ami-REPLACE-ME
      BlockDeviceMappings: &disk
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 300, VolumeType: gp3}}
      # One that may read and write your bucket. The head's must also be able to start instances.
      IamInstanceProfile: &profile {Name: rayapp}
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

file_mounts:
  /home/ray/rayapp: .
rsync_exclude: ["**/.git", "**/.git/**"]
rsync_filter: [".gitignore"]

setup_commands:
  - sudo apt-get update -qq && sudo apt-get install -qq -y g++ curl  # torch.compile needs a compiler.
  - pip install --quiet --constraint /home/ray/rayapp/constraints.txt '/home/ray/rayapp[s3]'

head_start_ray_commands:
  - ray stop
  # The dashboard runs whatever it is sent, so it is reached only through `ray dashboard`'s SSH tunnel.
  - ray start --head --port=6379 --dashboard-host=127.0.0.1 --autoscaling-config=~/ray_bootstrap_config.yaml

worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379
  - RAY_ADDRESS=$RAY_HEAD_IP:6379 nohup bash /home/ray/rayapp/jobs/spot_notice.sh > /tmp/spot_notice.log 2>&1 &
