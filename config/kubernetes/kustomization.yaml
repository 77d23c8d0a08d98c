# Edit keyway.toml and the image, make the secret, and run: kubectl apply -k . See docs/deployment.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [proxy.yaml]
images:
  - name: keyway
    newTag: 0.1.0
# Its name follows its content, so a change replaces the proxies one at a time.
configMapGenerator:
  - name: keyway
    files: [keyway.toml]
