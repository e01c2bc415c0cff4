groups:
  - name: dpucoll
    rules:
      - alert: DpucollAgentDown
        expr: up{job="dpucoll"} == 0
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "The agent at {{ $labels.instance }} does not answer."
          action: Run systemctl status dpucoll-agent there, and read its journal.
      - alert: DpucollCollectiveStuck
        expr: dpucoll_oldest_operation_seconds > 300
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "An operation at {{ $labels.instance }} has waited over five minutes."
          action: Run dpucoll top there to find the job, and dpucoll why to find the rank that holds it up.
      - alert: DpucollStraggler
        expr: >-
          sum by (instance) (rate(dpucoll_straggler_wait_seconds_sum[5m]))
          / sum by (instance) (rate(dpucoll_straggler_wait_seconds_count[5m])) > 1
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "Operations at {{ $labels.instance }} wait over a second for their last rank."
          action: Open the slow-job dashboard. The agent that waits least has the slow rank, and dpucoll trace there shows which.
      - alert: DpucollErrors
        expr: increase(dpucoll_errors_total[5m]) > 0
        labels:
          severity: warning
        annotations:
          summary: "Teams or connections at {{ $labels.instance }} fail with {{ $labels.cause }}."
          action: Read the journal there. Each failure names its team and the rank at fault.
      - alert: DpucollQuotaPressure
        expr: dpucoll_quota_usage_ratio > 0.8
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "limits.{{ $labels.quota }} at {{ $labels.instance }} is over 80% used."
          action: Find the job with dpucoll status, and stop its leak or raise the limit.
