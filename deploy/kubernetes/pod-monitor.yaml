# For the Prometheus Operator. The dashboards and the alerts expect job="dpucoll".
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: dpucoll-agent
  namespace: dpucoll
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: dpucoll-agent}
  podMetricsEndpoints:
    - port: metrics
      interval: 15s
      relabelings:
        - {action: replace, targetLabel: job, replacement: dpucoll}
