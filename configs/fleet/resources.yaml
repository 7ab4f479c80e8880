# The fleet's resources. docs/fleet.md is the manual, and `kubectl explain guest.spec` shows these
# descriptions.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: hosts.fleet.xoar
spec:
  group: fleet.xoar
  scope: Cluster
  names: {kind: Host, plural: hosts}
  versions:
    - name: v1
      served: true
      storage: true
      subresources: {status: {}}
      additionalPrinterColumns:
        - {name: State, type: string, jsonPath: .status.state}
        - {name: Address, type: string, jsonPath: .spec.address}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
        - {name: Message, type: string, jsonPath: .status.message}
      schema:
        openAPIV3Schema:
          description: A Xoar host. Its Nodes get its labels.
          type: object
          required: [spec]
          x-kubernetes-validations:
            - rule: size(self.metadata.name) <= 63
              message: a Host's name is a label of its Nodes, and so has up to 63 characters
          properties:
            spec:
              type: object
              required: [address, secret]
              properties:
                address:
                  description: Its Toolstack's API, as HOST:PORT.
                  type: string
                  pattern: '^\S+:[0-9]{1,5}$'
                secret:
                  description: >-
                    A Secret in the controller's namespace, with the files that
                    `xoar credential issue --operator` writes.
                  type: string
                  pattern: '^[a-z0-9][-a-z0-9.]{0,252}$'
            status:
              type: object
              properties:
                state: {type: string, description: 'Ready, Silent or Unfit.'}
                message: {type: string}
                machine: {type: string, description: The name in its host.cfg. No other may answer at its address.}
                nodes: {type: array, items: {type: string}}
                strays:
                  description: VMs that are named like the fleet's and have no Guest. The controller leaves them alone.
                  type: array
                  items: {type: string}
                leftovers:
                  description: The guests that are to be deleted from it once it answers, by their UIDs.
                  type: object
                  additionalProperties: {type: string}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: images.fleet.xoar
spec:
  group: fleet.xoar
  scope: Cluster
  names: {kind: Image, plural: images}
  versions:
    - name: v1
      served: true
      storage: true
      subresources: {status: {}}
      additionalPrinterColumns:
        - {name: State, type: string, jsonPath: .status.state}
        - {name: Bytes, type: integer, jsonPath: .status.sizeBytes}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
        - {name: Message, type: string, jsonPath: .status.message}
      schema:
        openAPIV3Schema:
          description: A disk of which each Guest gets a clone. Every tenant can read and use it.
          type: object
          required: [spec]
          properties:
            spec:
              type: object
              required: [url, sha256]
              x-kubernetes-validations:
                - rule: self.sha256 == oldSelf.sha256 && self.format == oldSelf.format
                  message: an Image's disk cannot change; make another Image
                - rule: has(self.kernel) || !has(self.ramdisk)
                  message: a ramdisk needs a kernel
              properties:
                url: &url {type: string, pattern: '^https?://\S+$', maxLength: 2048}
                sha256: &sha256 {type: string, pattern: '^[0-9a-f]{64}$', maxLength: 64}
                format: {type: string, enum: [raw, qcow2], default: raw}
                kernel:
                  description: Without one, GRUB follows the menu on the disk.
                  type: object
                  required: [url, sha256]
                  properties: {url: *url, sha256: *sha256}
                ramdisk:
                  type: object
                  required: [url, sha256]
                  properties: {url: *url, sha256: *sha256}
                cmdline: {type: string, maxLength: 1024}
            status:
              type: object
              properties:
                state: {type: string, description: Ready or Failed.}
                message: {type: string}
                sizeBytes: {type: integer}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: guests.fleet.xoar
spec:
  group: fleet.xoar
  scope: Namespaced
  names: {kind: Guest, plural: guests}
  versions:
    - name: v1
      served: true
      storage: true
      subresources: {status: {}}
      additionalPrinterColumns:
        - {name: State, type: string, jsonPath: .status.state}
        - {name: Host, type: string, jsonPath: .status.place.host}
        - {name: Address, type: string, jsonPath: .status.address}
        - {name: Reason, type: string, jsonPath: '.status.conditions[0].reason'}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
        - {name: Node, type: string, jsonPath: .status.place.node, priority: 1}
        - {name: Restarts, type: integer, jsonPath: .status.restarts, priority: 1}
        - {name: Message, type: string, jsonPath: '.status.conditions[0].message', priority: 1}
      schema:
        openAPIV3Schema:
          description: A virtual machine. Deleting it deletes its disks.
          type: object
          required: [spec]
          properties:
            spec:
              type: object
              required: [image, memory]
              x-kubernetes-validations:
                - message: only nodeSelector, cmdline and disposable can change; delete the Guest and make it again
                  rule: >-
                    self.image == oldSelf.image && self.memory == oldSelf.memory && self.vcpus == oldSelf.vcpus
                    && has(self.disk) == has(oldSelf.disk) && (!has(self.disk) || self.disk == oldSelf.disk)
                    && has(self.dataDisks) == has(oldSelf.dataDisks) && (!has(self.dataDisks) || self.dataDisks == oldSelf.dataDisks)
                    && has(self.bridges) == has(oldSelf.bridges) && (!has(self.bridges) || self.bridges == oldSelf.bridges)
                    && has(self.group) == has(oldSelf.group) && (!has(self.group) || self.group == oldSelf.group)
                    && has(self.userData) == has(oldSelf.userData) && (!has(self.userData) || self.userData == oldSelf.userData)
                    && has(self.sshKeys) == has(oldSelf.sshKeys) && (!has(self.sshKeys) || self.sshKeys == oldSelf.sshKeys)
              properties:
                image: {type: string, description: The name of an Image., pattern: '^[a-z0-9][-a-z0-9.]*$', maxLength: 253}
                memory: &size
                  description: A size in Mi, Gi or Ti, such as 512Mi.
                  type: string
                  pattern: '^[1-9][0-9]{0,6}(Mi|Gi|Ti)$'
                  maxLength: 9
                vcpus: {type: integer, minimum: 1, maximum: 128, default: 1}
                disk:
                  <<: *size
                  description: The size of xvda, which is a clone of the Image. The default is the Image's own.
                dataDisks: {type: array, description: 'The sizes of blank disks, from xvdb on.', maxItems: 14, items: *size}
                bridges:
                  description: >-
                    One for each vif. The namespace's annotation fleet.xoar/bridges must list them. Without
                    this the guest has one vif, on its NetBack's first bridge.
                  type: array
                  maxItems: 16
                  items: {type: string, pattern: '^[A-Za-z0-9]([-A-Za-z0-9_.]*[A-Za-z0-9])?$', maxLength: 15}
                group:
                  description: The guest shares its NetBack and its BlkBack only with this namespace's Guests of the same group.
                  type: string
                  minLength: 1
                  maxLength: 63
                nodeSelector:
                  description: Labels that its Host or its Node must have. A change counts from its next placement.
                  type: object
                  maxProperties: 16
                  additionalProperties: {type: string, maxLength: 63}
                cmdline: {type: string, description: Is added to the Image's command line., maxLength: 1000}
                userData: {type: string, description: The text for cloud-init., maxLength: 65536}
                sshKeys: {type: array, description: Public keys for cloud-init., maxItems: 32, items: {type: string, maxLength: 4096}}
                disposable:
                  description: If its host is out of service, it starts on another with new disks.
                  type: boolean
            status:
              description: The controller's record of the guest. An edit can lose its disks, or start a second copy.
              type: object
              x-kubernetes-preserve-unknown-fields: true
