# An agent on every node. First:
#   kubectl create namespace dpucoll
#   kubectl -n dpucoll create secret generic dpucoll --from-literal fabric-secret="$(openssl rand -hex 32)"
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: dpucoll-agent
  namespace: dpucoll
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: dpucoll-agent}
  # A new pod ends its node's jobs, so you choose when: drain the node, and delete the pod.
  updateStrategy: {type: OnDelete}
  template:
    metadata:
      labels: {app.kubernetes.io/name: dpucoll-agent}
    spec:
      hostNetwork: true
      # GPU nodes are tainted, and evicting an agent would end every job on its node.
      tolerations: [{operator: Exists}]
      priorityClassName: system-node-critical
      automountServiceAccountToken: false
      enableServiceLinks: false
      initContainers:
        # The kubelet makes the folder for root.
        - name: own-folder
          image: dpucoll-agent:0.1.0
          command: [chown, "7460:7460", /run/dpucoll]
          securityContext:
            runAsUser: 0
            capabilities: {drop: [ALL], add: [CHOWN]}
          volumeMounts: [{name: socket, mountPath: /run/dpucoll}]
      containers:
        - name: agent
          image: dpucoll-agent:0.1.0
          env:
            - name: NODE_IP
              valueFrom: {fieldRef: {fieldPath: status.hostIP}}
            - {name: DPUCOLL_FABRIC__LISTEN, value: "$(NODE_IP):7460"}
            - {name: DPUCOLL_HTTP__LISTEN, value: "$(NODE_IP):9460"}
            - {name: DPUCOLL_LOG__FORMAT, value: json}
            - name: DPUCOLL_FABRIC__SECRET
              valueFrom: {secretKeyRef: {name: dpucoll, key: fabric-secret}}
          ports:
            - {name: fabric, containerPort: 7460}
            - {name: metrics, containerPort: 9460}
          readinessProbe: {httpGet: {path: /readyz, port: metrics}, timeoutSeconds: 5}
          livenessProbe: {httpGet: {path: /healthz, port: metrics}, timeoutSeconds: 5}
          # A CPU limit would stall every job on the node whenever it is reached.
          resources:
            requests: {cpu: "1", memory: 128Mi}
            # For fabric.transport = verbs, name your RDMA device plug-in's resource, and add IPC_LOCK below.
            #limits: {rdma/hca: 1}
          securityContext:
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
          volumeMounts: [{name: socket, mountPath: /run/dpucoll}]
      volumes:
        - name: socket
          hostPath: {path: /run/dpucoll, type: DirectoryOrCreate}
