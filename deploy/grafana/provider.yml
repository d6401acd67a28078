apiVersion: 1
providers:
  - name: stream-knn
    type: file
    options:
      path: /etc/grafana/dashboards
