apiVersion: 1
providers:
  - name: warmroute
    folder: warmroute
    type: file
    options:
      path: /etc/grafana/dashboards
