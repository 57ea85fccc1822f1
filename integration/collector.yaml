receivers:
  otlp:
    protocols:
      # Inside the container. docker-compose.yml publishes the ports on loopback only.
      grpc: {endpoint: 0.0.0.0:4317}
      http: {endpoint: 0.0.0.0:4318}

processors:
  memory_limiter:
    check_interval: 1s
    limit_mib: 512

exporters:
  otlp_http/jaeger: {endpoint: http://jaeger:4318}
  otlp_http/tempo: {endpoint: http://tempo:4318}
  otlp_http/prometheus: {endpoint: http://prometheus:9090/api/v1/otlp}

service:
  pipelines:
    traces: {receivers: [otlp], processors: [memory_limiter], exporters: [otlp_http/jaeger, otlp_http/tempo]}
    metrics: {receivers: [otlp], processors: [memory_limiter], exporters: [otlp_http/prometheus]}
