apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources:
  - ../base

images:
  - name: hornbeam
    newTag: cuda

patches:
  - path: deployment.yaml
