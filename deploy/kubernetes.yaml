# Three replicas of `coordinator cron`. See docs/deploying.md. Before applying it:
#   - build an image that has your commands, and coordinator with its prometheus extra
#     (docs/install.md), and name it below;
#   - kubectl create secret generic nightly --from-literal=url=etcd://etcd:2379/prod
apiVersion: v1
kind: ConfigMap
metadata:
  name: nightly
data:
  crontab: |
    */5 * * * * echo "slot $COORDINATOR_SCHEDULED_AT, token $COORDINATOR_TOKEN"
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: nightly
spec:
  replicas: 3
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels: {app: nightly}
  template:
    metadata:
      labels: {app: nightly}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "9464"}
    spec:
      # Longer than --drain plus the TTL.
      terminationGracePeriodSeconds: 90
      # The pod's pause process then reaps whatever the commands leave behind.
      shareProcessNamespace: true
      # A Service named "coordinator" would otherwise add COORDINATOR_* variables of its own.
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext: {runAsNonRoot: true, runAsUser: 65534}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app: nightly}
      containers:
        - name: cron
          image: your-image:latest
          command: [coordinator, cron, nightly, /etc/coordinator/crontab]
          args: [--drain, 60s, --listen, "0.0.0.0:9464", --log-format, json]
          env:
            - name: COORDINATOR_URL
              valueFrom:
                secretKeyRef: {name: nightly, key: url}
            - name: COORDINATOR_NODE
              valueFrom:
                fieldRef: {fieldPath: metadata.name}
          ports:
            - {name: metrics, containerPort: 9464}
          # Never probe /leader here: followers would not become ready, and a rollout would stall.
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            initialDelaySeconds: 10
            timeoutSeconds: 5
          resources:
            requests: {cpu: 100m, memory: 128Mi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: crontab, mountPath: /etc/coordinator, readOnly: true}
      volumes:
        - name: crontab
          configMap: {name: nightly}
---
# Gives Prometheus the address of every pod: see prometheus.yml. A ServiceMonitor can select it too.
apiVersion: v1
kind: Service
metadata:
  name: nightly-metrics
  labels: {app: nightly}
spec:
  clusterIP: None
  # A pod that has lost the store is not ready, and is the one that most needs to be scraped.
  publishNotReadyAddresses: true
  selector: {app: nightly}
  ports:
    - {name: metrics, port: 9464, targetPort: metrics}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: nightly
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: nightly}
