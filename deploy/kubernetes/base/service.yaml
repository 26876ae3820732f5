apiVersion: v1
kind: Service
metadata:
  name: shortcue
spec:
  selector: { app.kubernetes.io/name: shortcue }
  ports:
    - { name: http, port: 8080, targetPort: http }
