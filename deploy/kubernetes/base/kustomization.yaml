apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources:
  - deployment.yaml
  - service.yaml
  - disruption-budget.yaml
  - autoscaler.yaml

labels:
  - pairs:
      app.kubernetes.io/name: hornbeam
    includeSelectors: true

# The name gains a hash of the contents, so a changed setting rolls the pods.
configMapGenerator:
  - name: hornbeam
    literals:
      - HORNBEAM_MODEL=HuggingFaceTB/SmolLM2-135M-Instruct
      - HORNBEAM_REQUEST_TIMEOUT=120
      - HORNBEAM_DRAIN_TIMEOUT=120
