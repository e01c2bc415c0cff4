# A whole configuration. To add dpucoll to your own, copy the two entries and the two files they name.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: dpucoll
    file_sd_configs:
      - files: [agents.yml]
