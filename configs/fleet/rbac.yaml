# What the controller and a tenant may do in the cluster. Whoever can read Secrets or write Pods in
# xoar-system controls every guest of the fleet.
apiVersion: v1
kind: Namespace
metadata:
  name: xoar-system
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: xoar-fleet, namespace: xoar-system}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: xoar-fleet
rules:
  # It patches these only to add and remove its finalizer.
  - {apiGroups: [fleet.xoar], resources: [hosts, guests], verbs: [get, list, watch, patch]}
  - {apiGroups: [fleet.xoar], resources: [images], verbs: [list, watch]}
  - {apiGroups: [fleet.xoar], resources: [hosts/status, images/status, guests/status], verbs: [patch]}
  # It is the kubelet of the hosts' Nodes.
  - {apiGroups: [""], resources: [nodes], verbs: [get, list, watch, create, patch, delete]}
  - {apiGroups: [""], resources: [nodes/status], verbs: [patch]}
  # A Pod in each Guest's namespace counts toward the quota. admission.yaml keeps it to such Pods.
  - {apiGroups: [""], resources: [pods], verbs: [list, watch, create, delete]}
  # An annotation lists a namespace's bridges.
  - {apiGroups: [""], resources: [namespaces], verbs: [get]}
  - {apiGroups: [""], resources: [events], verbs: [create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: xoar-fleet
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: xoar-fleet}
subjects: [{kind: ServiceAccount, name: xoar-fleet, namespace: xoar-system}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: xoar-fleet, namespace: xoar-system}
rules:
  # These have the certificates for the hosts.
  - {apiGroups: [""], resources: [secrets], verbs: [get]}
  # It takes its finalizer off the Pods that reserve room.
  - {apiGroups: [""], resources: [pods], verbs: [patch]}
  # One controller leads.
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get, create, patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: xoar-fleet, namespace: xoar-system}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: xoar-fleet}
subjects: [{kind: ServiceAccount, name: xoar-fleet, namespace: xoar-system}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: xoar-fleet, namespace: kube-node-lease}
rules:
  # It renews a Node's Lease for as long as the host answers.
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create, patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: xoar-fleet, namespace: kube-node-lease}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: xoar-fleet}
subjects: [{kind: ServiceAccount, name: xoar-fleet, namespace: xoar-system}]
---
# Bind this in a tenant's namespace. A tenant who could write Pods could get around its quota.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: xoar-tenant
rules:
  - {apiGroups: [fleet.xoar], resources: [guests], verbs: [get, list, watch, create, update, patch, delete]}
  - {apiGroups: ["", events.k8s.io], resources: [events], verbs: [get, list, watch]}
  - {apiGroups: [""], resources: [resourcequotas], verbs: [get, list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: xoar-images
rules:
  - {apiGroups: [fleet.xoar], resources: [images], verbs: [get, list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: xoar-images
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: xoar-images}
subjects: [{apiGroup: rbac.authorization.k8s.io, kind: Group, name: "system:authenticated"}]
