{{- if eq (include "warmroute.database" .) "own" }}
{{- $name := print (include "warmroute.name" .) "-database" }}
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ $name }}
spec:
  serviceName: {{ $name }}
  selector:
    matchLabels: { app.kubernetes.io/name: {{ $name }} }
  template:
    metadata:
      labels: { app.kubernetes.io/name: {{ $name }} }
    spec:
      {{- include "warmroute.pod" (list . dict (dict "runAsUser" 70 "fsGroup" 70)) | nindent 6 }}
      automountServiceAccountToken: false
      containers:
        - name: database
          image: {{ quote .Values.database.image }}
          env:
            - { name: PGDATA, value: /data/postgres } # the volume's root is not empty
            - { name: POSTGRES_USER, value: warmroute }
            - name: POSTGRES_PASSWORD
              valueFrom: { secretKeyRef: { name: {{ include "warmroute.secretName" . }}, key: database-password } }
          ports:
            - { name: postgres, containerPort: 5432 }
          readinessProbe:
            exec: { command: [pg_isready, --quiet, --host, 127.0.0.1, --username, warmroute] }
          resources:
            requests: { cpu: 100m, memory: 256Mi }
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: data, mountPath: /data }
  volumeClaimTemplates:
    - metadata: { name: data }
      spec:
        accessModes: [ReadWriteOnce]
        {{- with .Values.database.storageClass }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests: { storage: {{ quote .Values.database.storage }} }
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
spec:
  selector: { app.kubernetes.io/name: {{ $name }} }
  ports:
    - { name: postgres, port: 5432, targetPort: postgres }
{{- end }}
