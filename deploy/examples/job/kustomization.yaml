apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources:
  - job.yaml

components:
  - ../../component

# Any setting can be given to all of the kustomization's workloads.
patches:
  - patch: |
      apiVersion: v1
      kind: ConfigMap
      metadata:
        name: cupti-otel
      data:
        CUPTI_OTEL_MODE: full
