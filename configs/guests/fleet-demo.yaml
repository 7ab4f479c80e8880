# The Guests of `make fleet-demo`. The two groups have one name, and are still two groups, since
# they are in two namespaces.
apiVersion: v1
kind: Namespace
metadata: {name: blue}
---
apiVersion: v1
kind: Namespace
metadata: {name: red}
---
# blue/web fills this, and a drain moves it all the same.
apiVersion: v1
kind: ResourceQuota
metadata: {name: guests, namespace: blue}
spec:
  hard: {requests.memory: 192Mi, requests.ephemeral-storage: 1Gi}
---
apiVersion: fleet.xoar/v1
kind: Guest
metadata: {name: web, namespace: blue}
spec:
  image: demo
  memory: 192Mi
  disk: 128Mi
  group: production
  userData: "#cloud-config\n"
---
apiVersion: fleet.xoar/v1
kind: Guest
metadata: {name: shop, namespace: red}
spec:
  image: demo
  memory: 192Mi
  dataDisks: [1Gi]
  group: production
---
apiVersion: fleet.xoar/v1
kind: Guest
metadata: {name: cache, namespace: red}
spec:
  image: demo
  memory: 192Mi
  group: production
  disposable: true
