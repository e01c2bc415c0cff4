# DDP in two pods. All that a pod needs of dpucoll is the wheel and the agent's folder.
apiVersion: v1
kind: Service
metadata:
  name: train
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {batch.kubernetes.io/job-name: train}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  backoffLimit: 0
  template:
    spec:
      subdomain: train
      restartPolicy: Never
      containers:
        - name: train
          image: dpucoll-pytorch:0.1.0
          command: [dpucoll, run, --, torchrun, --nnodes=2, "--node-rank=$(INDEX)", --master-addr=train-0.train, /train.py]
          env:
            - name: INDEX
              valueFrom: {fieldRef: {fieldPath: "metadata.annotations['batch.kubernetes.io/job-completion-index']"}}
            - {name: DPUCOLL_JOB_NAME, value: train}
            # torch looks for its user's name.
            - {name: USER, value: train}
          volumeMounts: [{name: dpucoll, mountPath: /run/dpucoll}]
      volumes:
        - name: dpucoll
          hostPath: {path: /run/dpucoll, type: Directory}
