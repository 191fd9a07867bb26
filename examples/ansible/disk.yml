---
# Gives one iSCSI or iSER host a disk on a running Penstock server, grows it, or takes it away:
#
#   ansible-playbook -i storage1.example.com, disk.yml -e @vm1.yml
#   ansible-playbook -i storage1.example.com, disk.yml -e @vm1.yml -e state=absent
#
# vm1.yml describes the variables. The secret stays in its file on the server, so Ansible never
# sees it and cannot log it.
- name: Provision a disk for a host
  hosts: all
  become: true
  gather_facts: false
  vars:
    state: present
    remove_file: false
    penstock_program: penstock
    penstock_state: /var/lib/penstock
    # Each command goes to the server as a list of words, so no shell reads a name.
    disk_command: ["{{ penstock_program }}", disk]
    common: ["{{ disk_name }}", --json, --state, "{{ penstock_state }}"]
    mapping: [--target, "{{ target }}", --host, "{{ host_name }}"]

  tasks:
    - name: Check the state that is asked for
      ansible.builtin.assert:
        that: state in ['present', 'absent']
        fail_msg: state must be present or absent
        quiet: true

    - name: Provide the disk
      # The commands have no dry run, so --check skips them.
      when: state == 'present' and not ansible_check_mode
      block:
        - name: Look for the disk
          ansible.builtin.command:
            argv: "{{ disk_command + ['show'] + common }}"
          register: shown
          changed_when: false
          failed_when: false

        # For a disk that exists this only checks the path, since another size would contradict it.
        - name: Create the disk
          ansible.builtin.command:
            argv: >-
              {{ disk_command + ['create'] + common + ['--path', disk_path]
                 + (['--size', disk_size | string] if shown.rc != 0 else []) }}
          register: created
          changed_when: created.rc == 0 and (created.stdout | from_json).changed

        - name: Grow the disk to its size
          ansible.builtin.command:
            argv: "{{ disk_command + ['resize'] + common + ['--size', disk_size | string] }}"
          register: resized
          changed_when: resized.rc == 0 and (resized.stdout | from_json).changed

        # With --replace-access, a new network or secret replaces the host's earlier one.
        - name: Map the disk to the host
          ansible.builtin.command:
            argv: >-
              {{ disk_command + ['map'] + common + mapping
                 + ['--from', host_network, '--replace-access']
                 + ['--chap-user', chap_user | string, '--chap-secret-file', chap_secret_file] }}
          register: mapped
          changed_when: mapped.rc == 0 and (mapped.stdout | from_json).changed

        - name: Say how the host finds the disk
          vars:
            disk: "{{ mapped.stdout | from_json }}"
          ansible.builtin.debug:
            msg: "LUN {{ disk.lun }}, /dev/disk/by-id/wwn-0x{{ disk.naa }}, {{ disk.urls | join(' ') }}"

    - name: Take the disk away
      when: state == 'absent'
      block:
        - name: Unmap the disk from the host
          ansible.builtin.command:
            argv: "{{ disk_command + ['unmap'] + common + mapping }}"
          register: unmapped
          changed_when: unmapped.rc == 0 and (unmapped.stdout | from_json).changed

        - name: Delete the disk
          ansible.builtin.command:
            argv: >-
              {{ disk_command + ['delete'] + common
                 + (['--remove-file'] if remove_file | bool else []) }}
          register: deleted
          changed_when: deleted.rc == 0 and (deleted.stdout | from_json).changed
