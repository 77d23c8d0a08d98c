apiVersion: apps/v1
kind: Deployment
metadata:
  name: keyway
spec:
  replicas: 2
  selector:
    matchLabels: { app: keyway }
  strategy:
    rollingUpdate: { maxUnavailable: 0, maxSurge: 1 }
  template:
    metadata:
      labels: { app: keyway }
    spec:
      automountServiceAccountToken: false
      # The pause below, then limits.drain_timeout.
      terminationGracePeriodSeconds: 40
      securityContext:
        runAsNonRoot: true
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: proxy
          image: keyway
          ports:
            - { name: postgres, containerPort: 6432 }
            - { name: http, containerPort: 9432 }
          startupProbe:
            httpGet: { path: /healthz, port: http }
            periodSeconds: 2
            # The first proxy of a release upgrades the catalog.
            failureThreshold: 150
          livenessProbe:
            httpGet: { path: /healthz, port: http }
          readinessProbe:
            httpGet: { path: /readyz, port: http }
            periodSeconds: 2
            timeoutSeconds: 3
          lifecycle:
            # The service goes on sending clients for a moment.
            preStop:
              exec: { command: [sleep, "5"] }
          resources:
            requests: { cpu: "2", memory: 512Mi }
            limits: { memory: 3Gi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: config, mountPath: /etc/keyway, readOnly: true }
            - { name: secrets, mountPath: /run/secrets/keyway, readOnly: true }
      volumes:
        - name: config
          configMap: { name: keyway }
        - name: secrets
          secret: { secretName: keyway }
---
apiVersion: v1
kind: Service
metadata:
  name: keyway
spec:
  selector: { app: keyway }
  # A cancel request must reach the proxy that has its session.
  sessionAffinity: ClientIP
  ports:
    - { name: postgres, port: 5432, targetPort: postgres }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: keyway
spec:
  maxUnavailable: 1
  selector:
    matchLabels: { app: keyway }
