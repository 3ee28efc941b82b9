apiVersion: 1
providers:
  - name: hornbeam
    type: file
    options:
      path: /etc/grafana/dashboards
