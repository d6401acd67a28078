# For compose.yaml. The alerts expect one job for each model, with a name that starts "stream-knn".
global:
  scrape_interval: 5s
  evaluation_interval: 15s
rule_files: [alerts.yml]
scrape_configs:
  - job_name: stream-knn
    static_configs:
      - targets: ["worker:8080"]
