# The tier of Collectors between a fleet's sidecars and its backends. See docs/kubernetes.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: observability

resources:
  - gateway.yaml

configMapGenerator:
  - name: cupti-otel-gateway
    literals:
      - TRACES_ENDPOINT=http://tempo:4318
      - METRICS_ENDPOINT=http://prometheus:9090/api/v1/otlp
  - name: cupti-otel-gateway-config
    files:
      - collector.yaml
