apiVersion: 1
providers:
  - name: cupti-otel
    folder: GPU
    type: file
    options:
      path: /etc/grafana/dashboards
