# Each alert is quiet for nine minutes, and then its cause begins.
rule_files:
  - ../../deploy/prometheus/alerts.yml
tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="dpucoll", instance="a"}', values: 1x9 0x20}
    alert_rule_test:
      - {alertname: DpucollAgentDown, eval_time: 9m}
      - alertname: DpucollAgentDown
        eval_time: 28m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a, job: dpucoll}
            exp_annotations:
              summary: The agent at a does not answer.
              action: Run systemctl status dpucoll-agent there, and read its journal.
  - interval: 1m
    input_series:
      - {series: 'dpucoll_oldest_operation_seconds{instance="a"}', values: 0x9 60+60x20}
    alert_rule_test:
      - {alertname: DpucollCollectiveStuck, eval_time: 9m}
      - alertname: DpucollCollectiveStuck
        eval_time: 28m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a}
            exp_annotations:
              summary: An operation at a has waited over five minutes.
              action: Run dpucoll top there to find the job, and dpucoll why to find the rank that holds it up.
  - interval: 1m
    input_series:
      - {series: 'dpucoll_straggler_wait_seconds_sum{instance="a"}', values: 0+1x9 10+50x20}
      - {series: 'dpucoll_straggler_wait_seconds_count{instance="a"}', values: 0+10x30}
    alert_rule_test:
      - {alertname: DpucollStraggler, eval_time: 9m}
      - alertname: DpucollStraggler
        eval_time: 28m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations:
              summary: Operations at a wait over a second for their last rank.
              action: Open the slow-job dashboard. The agent that waits least has the slow rank, and dpucoll trace there shows which.
  - interval: 1m
    input_series:
      - {series: 'dpucoll_errors_total{instance="a", cause="node_lost"}', values: 0x9 1+1x20}
    alert_rule_test:
      - {alertname: DpucollErrors, eval_time: 9m}
      - alertname: DpucollErrors
        eval_time: 28m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, cause: node_lost}
            exp_annotations:
              summary: Teams or connections at a fail with node_lost.
              action: Read the journal there. Each failure names its team and the rank at fault.
  - interval: 1m
    input_series:
      - {series: 'dpucoll_quota_usage_ratio{instance="a", quota="sessions"}', values: 0.5x9 0.9x20}
    alert_rule_test:
      - {alertname: DpucollQuotaPressure, eval_time: 9m}
      - alertname: DpucollQuotaPressure
        eval_time: 28m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, quota: sessions}
            exp_annotations:
              summary: limits.sessions at a is over 80% used.
              action: Find the job with dpucoll status, and stop its leak or raise the limit.
