global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yaml

scrape_configs:
  - job_name: hornbeam
    authorization:
      credentials_file: /run/secrets/api-key
    static_configs:
      - targets: [hornbeam:8000]
