# To merge into the config of a Prometheus in the cluster.
rule_files: [alerts.yml]
scrape_configs:
  - job_name: stream-knn-orders
    scrape_interval: 15s
    # The Service's SRV record lists the pods by name, so their series go on across restarts.
    dns_sd_configs:
      - names: [_http._tcp.orders.stream-knn.svc.cluster.local]
