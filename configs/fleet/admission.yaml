# Roles cannot tell the fleet's Pods and Nodes from the cluster's others. Without this policy, the
# controller's account could run a container of its choice under any namespace's account.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: xoar-fleet
spec:
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods, nodes, nodes/status], operations: [CREATE, UPDATE, DELETE]}
  matchConditions:
    - name: by-the-controller
      expression: request.userInfo.username == 'system:serviceaccount:xoar-system:xoar-fleet'
  variables:
    - {name: it, expression: "request.operation == 'CREATE' ? object : oldObject"}
    - {name: isPod, expression: "request.resource.resource == 'pods'"}
  validations:
    - message: the fleet's controller touches only the fleet's own Pods and Nodes
      expression: >-
        has(variables.it.metadata.labels)
        && (variables.isPod ? 'fleet.xoar/guest' : 'fleet.xoar/host') in variables.it.metadata.labels
    - message: the fleet's Pods are placeholders, which cannot run
      expression: >-
        !variables.isPod || request.operation == 'DELETE' || !has(object.spec.initContainers)
        && object.spec.containers.all(c, c.image == 'placeholder.invalid/guest')
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: xoar-fleet
spec:
  policyName: xoar-fleet
  validationActions: [Deny]
