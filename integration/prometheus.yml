# Metrics are pushed to Prometheus' OTLP receiver, so nothing is scraped.
global:
  evaluation_interval: 15s

storage:
  tsdb:
    # Collectors send requests side by side, and a replay's points are in the past.
    out_of_order_time_window: 30m

rule_files:
  - alerts.yml
