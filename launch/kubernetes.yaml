# Two nodes of eight GPUs. Set the image, the volume claims and the overrides, then:
#   kubectl apply -f launch/kubernetes.yaml
# With a bucket and no shared volume: see the three places marked "bucket".
# For another node count, change completions, parallelism and NNODES together.
apiVersion: v1
kind: Service
metadata:
  name: sft-app
spec:
  clusterIP: None # gives each pod the name <job>-<index>.<service>
  publishNotReadyAddresses: true
  selector:
    batch.kubernetes.io/job-name: sft-app
---
apiVersion: batch/v1
kind: Job
metadata:
  name: sft-app
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  backoffLimit: 8 # counts pods, and one crash fails them all
  podReplacementPolicy: Failed # a new pod waits until the old one has saved
  podFailurePolicy:
    rules:
      - action: FailJob # bad input or config: a retry cannot help
        onExitCodes: { containerName: trainer, operator: In, values: [2] }
      - action: Ignore # saved after a signal: start again, and resume
        onExitCodes: { containerName: trainer, operator: In, values: [75] }
      - action: Ignore # preempted or evicted
        onPodConditions:
          - { type: DisruptionTarget, status: "True" }
  template:
    spec:
      subdomain: sft-app
      restartPolicy: Never
      terminationGracePeriodSeconds: 600 # one step and one save
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
      containers:
        - name: trainer
          image: sft-app:latest
          args: # one override to an item, with no shell in between
            - train
            - +experiment=code_7b_hsdp
          env:
            - { name: NNODES, value: "2" }
            - { name: NPROC_PER_NODE, value: "8" }
            - { name: MASTER_ADDR, value: sft-app-0.sft-app }
            - name: JOB_NAME
              valueFrom:
                fieldRef:
                  fieldPath: metadata.labels['batch.kubernetes.io/job-name']
            - { name: DEFAULT_RUN_DIR, value: /runs/$(JOB_NAME) } # unless args name a run_dir; the same at a restart
            # bucket: { name: DEFAULT_RUN_DIR, value: "s3://my-bucket/$(JOB_NAME)" }
            - name: WANDB_API_KEY
              valueFrom:
                secretKeyRef: { name: sft-app, key: wandb-api-key, optional: true }
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: { name: sft-app, key: hf-token, optional: true }
          envFrom: # bucket: AWS_ACCESS_KEY_ID and the like, unless the pod has an identity of its own
            - secretRef: { name: sft-app-bucket, optional: true }
          resources:
            requests: { cpu: "32", memory: 256Gi }
            limits:
              nvidia.com/gpu: "8"
              # Brings /dev/infiniband into the pod; without it NCCL uses TCP. Each cluster has its own name for
              # it (kubectl describe node), and the pods stay Pending under a wrong one. With no RDMA, remove it.
              rdma/rdma_shared_device_a: "1"
          securityContext:
            allowPrivilegeEscalation: false
          volumeMounts:
            - { name: runs, mountPath: /runs }
            - { name: cache, mountPath: /cache }
            - { name: shm, mountPath: /dev/shm }
      volumes: # both claims need ReadWriteMany. bucket: replace each with `emptyDir: {}`
        - name: runs
          persistentVolumeClaim: { claimName: sft-app-runs }
        - name: cache
          persistentVolumeClaim: { claimName: sft-app-cache }
        - name: shm # NCCL needs more than the default 64 MiB
          emptyDir: { medium: Memory }
