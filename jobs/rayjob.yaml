# The same run on Kubernetes, with KubeRay: `kubectl apply -f jobs/rayjob.yaml`. See docs/clusters.md.
# The cluster is made for the job, grows from no workers, and is deleted when the job ends.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: rayapp-gpt2
spec:
  entrypoint: >-
    python -m rayapp train /home/ray/rayapp/configs/gpt2-124m.yaml
    storage=s3://YOUR-BUCKET/runs 'cluster.workers=[8,32]'
  backoffLimit: 3  # After losing the head, a new cluster resumes the run.
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: "2.61.0"
    # Ray refuses a pod without the cluster's token. KubeRay makes one and gives it to each, and to the submitter.
    authOptions: {mode: token}
    enableInTreeAutoscaling: true
    autoscalerOptions: {version: v2, idleTimeoutSeconds: 120}
    headGroupSpec:
      serviceType: ClusterIP  # The dashboard is reached with `kubectl port-forward`.
      rayStartParams: {num-cpus: "0"}
      template:
        spec:
          containers:
            - name: head
              image: &image YOUR-REGISTRY/rayapp:latest  # Built from jobs/Dockerfile.
              envFrom:  # HF_TOKEN and AWS_*. The driver hands them to its workers.
                - secretRef: {name: rayapp, optional: true}
              env:
                - {name: RAY_JOB_STOP_WAIT_TIME_S, value: "300"}
              resources:
                requests: {cpu: "4", memory: 16Gi}
                limits: {cpu: "4", memory: 16Gi}
    workerGroupSpecs:
      - groupName: tokenizer
        replicas: 0
        minReplicas: 0
        maxReplicas: 8
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: worker
                image: *image
                resources:
                  requests: {cpu: "16", memory: 32Gi}
                  limits: {cpu: "16", memory: 32Gi}
      - groupName: trainer
        replicas: 0
        minReplicas: 0
        maxReplicas: 4
        rayStartParams: {num-cpus: "0"}  # So that tokenizing never starts a GPU pod.
        template:
          spec:
            terminationGracePeriodSeconds: 120
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - name: worker
                image: *image
                resources:
                  requests: {cpu: "32", memory: 256Gi, nvidia.com/gpu: 8}
                  limits: {cpu: "32", memory: 256Gi, nvidia.com/gpu: 8}
                lifecycle:
                  preStop:  # An eviction becomes a preemption notice. The pod stays until its workers have saved.
                    exec:
                      command:
                        - bash
                        - -c
                        - >-
                          ray drain-node --reason DRAIN_NODE_REASON_PREEMPTION --reason-message eviction
                          --deadline-remaining-seconds 110; while pgrep -f 'ray::Ray[T]rain' > /dev/null; do sleep 1; done
