# The Deployment with PC sampling. Its nodes must let ordinary users read the GPU's counters: see docs/kubernetes.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources:
  - ../deployment

patches:
  - patch: |
      apiVersion: v1
      kind: ConfigMap
      metadata:
        name: cupti-otel
      data:
        CUPTI_OTEL_PC_SAMPLING: "on"
