# The file server of the qemu backend.
- name: server-follows-symlinks
  weakens: The file server follows a symlink on the host
  file: src/host/tree/server/nodes.rs
  from: OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC,
  to: OFlags::PATH | OFlags::CLOEXEC,
  # The reply to a request that makes a symlink must still describe the symlink, or the guest refuses the reply.
  also:
    - file: src/host/tree/server/requests.rs
      from: Ok(state.entry(parent, name, &name.find_in(&dir)?.metadata()?))
      to: |
        let made = at::openat(&dir, name.get(), OFlags::PATH | OFlags::NOFOLLOW, Mode::empty())?;
        Ok(state.entry(parent, name, &File::from(made).metadata()?))
  caught_by: [no-way-out/by-path-and-link]
  observed: relative 6
  batch: jail-a

# Linux lets any user create the character device 0:0, which is the number that the server passes.
- name: server-makes-devices
  weakens: The guest can create a device on the host
  file: src/host/tree/server/requests.rs
  from: FileType::RegularFile | FileType::Fifo | FileType::Socket
  to: FileType::RegularFile | FileType::Fifo | FileType::Socket | FileType::CharacterDevice
  also: [{ file: src/host/confinement/file_rules.rs, from: "AccessFs::MakeChar | ", to: "" }]
  caught_by: [no-root-files/no-character-device]
  observed: a device
  batch: jail-a

- name: server-keeps-setuid
  weakens: The guest can leave a setuid file of the tree's owner on the host
  file: src/host/tree/server/attributes.rs
  from: else { 0o1777 }
  to: else { 0o5777 }
  caught_by: [no-setuid-bits/bits-are-dropped]
  observed: "4755"
  batch: jail-a

- name: append-at-the-guests-offset
  weakens: An append in the guest overwrites what the host has appended
  file: src/host/tree/server/requests.rs
  from: appends.then_some(WritevFlags::RWF_APPEND),
  to: None,
  caught_by: [tree-edits/host-reads-every-line]
  batch: jail-a

- name: lookup-error-passed-on
  weakens: The manager can remove a read-only mount, by making the host fail to look up its path
  file: src/host/tree/server/requests.rs
  from: Err(Errno::NOMEM.into())
  to: Err(error)
  caught_by: [manager-view/mount-outlasts-an-error]
  observed: unmounted
  batch: jail-b

- name: hidden-files-are-sent
  weakens: A private copy gets the files that `hide` matches
  file: src/util/git/working_tree.rs
  from: None if is_hidden(path(name)) =>
  to: None if false && is_hidden(path(name)) =>
  also: [{ file: src/util/git/working_tree.rs, from: "indexed.filter(|path| matches(path))", to: 'indexed.filter(|path| matches(path) && path.ends_with(".npmrc"))' }]
  caught_by: [copy-is-private/only-visible-files]
  observed: secret
  batch: copy

- name: pulled-objects-not-checked
  weakens: A pull accepts a tree that writes into `.git`
  file: src/host/copy/fetch.rs
  from: git.unpack(pack, &["--strict"])?;
  to: git.unpack(pack, &[])?;
  caught_by: [copy-is-private/forged-work-is-refused, copy-is-private/refusal-leaves-nothing]
  batch: copy

- name: pull-checks-out
  weakens: A pull also changes the user's index
  file: src/host/copy/pull.rs
  from: self.add_objects(fetched, &commit)?;
  to: self.add_objects(fetched, &commit)?; let _ = repository.git.run(&["read-tree", commit.as_str()]);
  caught_by: [copy-is-private/only-the-branch]
  batch: copy

- name: edits-of-hidden-files-are-sent
  weakens: A private copy gets the uncommitted changes of a committed file that is hidden
  file: src/util/git/working_tree.rs
  from: hidden.extend(self.restore_committed(is_hidden)?);
  to: hidden.extend(self.restore_committed(&|_| false)?);
  caught_by: [copy-is-private/only-visible-files]
  observed: edited
  batch: copy
