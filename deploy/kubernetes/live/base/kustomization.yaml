# What the writer and its followers have in common. For GPUs, name ../../gpu here.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources:
  - ../../cpu
  - volume.yaml
  - writer.yaml

configMapGenerator:
  - name: hornbeam
    behavior: merge
    literals:
      - HORNBEAM_CATALOG_DIR=/catalog-dir

patches:
  - path: mount.yaml

replacements:
  - source: {kind: Deployment, name: hornbeam, fieldPath: spec.template.spec}
    targets:
      - select: {kind: Deployment, name: hornbeam-writer}
        fieldPaths: [spec.template.spec]
