# The sidecar: takes the pod's GPU telemetry on loopback, and compresses and forwards it.
receivers:
  otlp:
    protocols:
      http:
        endpoint: 127.0.0.1:14318

processors:
  # Past this it refuses requests, and the library holds them or counts what it drops.
  memory_limiter:
    check_interval: 1s
    limit_mib: 200

exporters:
  otlp_grpc:
    endpoint: ${env:OTLP_ENDPOINT}
    tls:
      insecure: ${env:OTLP_INSECURE}
    balancer_name: round_robin
    compression: zstd
    # No batching here: the library's requests are batches already, and a full queue must be able to refuse them.
    sending_queue:
      sizer: bytes
      queue_size: 33554432

service:
  # Port 8888 may be another container's.
  telemetry:
    metrics:
      level: none
  pipelines:
    traces: {receivers: [otlp], processors: [memory_limiter], exporters: [otlp_grpc]}
    metrics: {receivers: [otlp], processors: [memory_limiter], exporters: [otlp_grpc]}
