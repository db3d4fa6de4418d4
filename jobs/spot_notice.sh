#!/usr/bin/env bash
# Runs on each EC2 worker of cluster.yaml. EC2 announces a spot reclaim two minutes ahead, in the
# instance's own metadata; this passes it on to Ray, and rayapp then saves and leaves the node.
set -u
metadata=http://169.254.169.254/latest

reclaimed() {
  local token
  token=$(curl -fsS -m 2 -X PUT -H "X-aws-ec2-metadata-token-ttl-seconds: 60" "$metadata/api/token") &&
    curl -fs -m 2 -H "X-aws-ec2-metadata-token: $token" "$metadata/meta-data/spot/instance-action"
}

until reclaimed; do sleep 3; done
ray drain-node --reason DRAIN_NODE_REASON_PREEMPTION --reason-message "spot reclaim" --deadline-remaining-seconds 110
