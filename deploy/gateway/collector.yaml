# The gateway keeps no state, so any replica can take any request.
receivers:
  otlp:
    protocols:
      grpc:
        endpoint: "[${env:POD_IP}]:4317"
        # Sidecars look the replicas up again when a connection ends, and so find new ones.
        keepalive:
          server_parameters:
            max_connection_age: 2m
            max_connection_age_grace: 30s

processors:
  memory_limiter:
    check_interval: 1s
    limit_mib: 1600

exporters:
  otlp_http/traces:
    endpoint: ${env:TRACES_ENDPOINT}
    sending_queue: &queue
      sizer: bytes
      queue_size: 134217728
      # In bytes, to stay under the 4 MiB that backends usually take.
      batch:
        flush_timeout: 1s
        min_size: 1048576
        max_size: 3145728
  otlp_http/metrics:
    endpoint: ${env:METRICS_ENDPOINT}
    sending_queue: *queue

service:
  pipelines:
    traces: {receivers: [otlp], processors: [memory_limiter], exporters: [otlp_http/traces]}
    metrics: {receivers: [otlp], processors: [memory_limiter], exporters: [otlp_http/metrics]}
