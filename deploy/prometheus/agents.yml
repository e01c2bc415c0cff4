# Each agent's http.listen. Prometheus rereads this file when it changes.
- targets: ["127.0.0.1:9460"]
