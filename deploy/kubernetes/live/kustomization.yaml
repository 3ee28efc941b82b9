# Catalogs that change while the pods run: one writer, and followers of its folder.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources:
  - base

patches:
  - path: followers.yaml
  - path: writer.yaml
