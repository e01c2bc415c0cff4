apiVersion: 1
providers:
  - name: dpucoll
    folder: dpucoll
    type: file
    options:
      path: /usr/share/dpucoll/dashboards
