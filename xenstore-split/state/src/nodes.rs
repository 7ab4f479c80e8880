//! The operations on nodes, each checked against one client's rights and limits.
//! Trusts none of their arguments.

use crate::draft::View;
use crate::quota::{Quota, Refusal};
use crate::rights::{Rights, Viewer};
use crate::tree::Node;
use crate::watches::Reach;
use alloc::{string::String, vec, vec::Vec};
use xenstore_mailbox::Answer;
use xenstore_wire::{Errno, PAYLOAD_MAX, Permission, path, terminated};

type Outcome<T = ()> = Result<T, Refusal>;

impl View<'_> {
    /// The node at `path` or its nearest ancestor, with the path of that.
    fn nearest<'p>(&self, mut path: &'p str) -> Outcome<(&'p str, &Node)> {
        loop {
            if let Some(node) = self.peek(path) {
                return Ok((path, node));
            }
            path = path::split(path).ok_or(Errno::Absent)?.0;
        }
    }

    /// Adds a node below one that exists.
    pub fn attach(&mut self, path: &str, node: Node, fires: Option<Reach>) -> Outcome {
        let (parent_path, name) = path::split(path).ok_or(Errno::Invalid)?;
        let mut parent = self.get(parent_path)?.ok_or(Errno::Absent)?;
        parent.children.add(name);
        self.set(parent_path, Some(parent), None)?;
        self.set(path, Some(node), fires)
    }

    /// Removes a node and all below it.
    pub fn detach(&mut self, path: &str) -> Outcome {
        let (parent_path, name) = path::split(path).ok_or(Errno::Invalid)?;
        // A transaction that is bound to conflict can see a node without its parent.
        if let Some(mut parent) = self.get(parent_path)? {
            parent.children.remove(name);
            self.set(parent_path, Some(parent), None)?;
        }
        let mut doomed = vec![(String::from(path), Reach::Ancestors)];
        while let Some((path, reach)) = doomed.pop() {
            let children = self.children(&path);
            doomed.extend(
                children.split_terminator('\0').map(|name| (path::join(&path, name), Reach::Exact)),
            );
            self.set(&path, None, Some(reach))?;
        }
        Ok(())
    }
}

/// A client at work on the tree.
pub(crate) struct Actor<'a> {
    pub viewer: Viewer<'a>,
    pub view: View<'a>,
}

impl Actor<'_> {
    /// The node, or `None` if it is absent, provided that the client's rights there are `enough`.
    /// A refusal leaves no trace in the draft, so that conflicts reveal nothing about the node.
    fn open(&mut self, path: &str, enough: impl FnOnce(Rights) -> bool) -> Outcome<Option<Node>> {
        if !path::is_valid(path) {
            return Err(Errno::Invalid.into());
        }
        let (found, node) = self.view.nearest(path)?;
        if !enough(self.viewer.rights(path, node)) {
            return Err(Errno::Denied.into());
        }
        let mut above = path;
        while let Some((parent, _)) = path::split(above).filter(|_| above != found) {
            self.view.get(parent)?;
            above = parent;
        }
        self.view.get(path)
    }

    fn hide_foreign<T>(&self, path: &str, outcome: Outcome<T>) -> Outcome<T> {
        outcome.map_err(|refusal| match refusal {
            Refusal::Plain(Errno::Denied) if self.viewer.is_foreign(path) => Errno::Absent.into(),
            other => other,
        })
    }

    fn open_to_read(&mut self, path: &str) -> Outcome<Node> {
        let passes = self.viewer.passes_through(path);
        let node = self.open(path, |rights| rights.read || passes);
        Ok(self.hide_foreign(path, node)?.ok_or(Errno::Absent)?)
    }

    fn within(&self, amount: usize, limit: usize, quota: Quota) -> Outcome {
        if amount > limit { Err(Refusal::Over(self.viewer.me.id, quota)) } else { Ok(()) }
    }

    pub fn read(&mut self, path: &str) -> Outcome<Vec<u8>> {
        Ok(self.open_to_read(path)?.value.into())
    }

    pub fn permissions(&mut self, path: &str) -> Outcome<Answer> {
        Ok(Answer::Permissions(self.open_to_read(path)?.permissions.into()))
    }

    pub fn children(&mut self, path: &str, offset: usize) -> Outcome<Answer> {
        let node = self.open_to_read(path)?;
        let all = self.viewer.rights(path, &node).read;
        let names = self.view.children(path);
        let shown = |name: &&str| all || self.viewer.is_shown(&path::join(path, name));
        let names: String =
            names.split_terminator('\0').filter(shown).flat_map(|name| [name, "\0"]).collect();
        let rest = names.get(offset..).unwrap_or_default();
        let names = rest.get(..PAYLOAD_MAX).unwrap_or(rest).into();
        let complete = rest.len() <= PAYLOAD_MAX;
        Ok(Answer::Children { generation: node.generation, names, complete })
    }

    /// The name and the value of each child, NUL-terminated. It is all or nothing, so that a child
    /// which is left out is one that does not exist.
    pub fn read_children(&mut self, path: &str) -> Outcome<Vec<u8>> {
        let node = self.open(path, |rights| rights.read);
        let node = self.hide_foreign(path, node)?.ok_or(Errno::Absent)?;
        let mut reply = Vec::new();
        for name in node.children.list().ok_or(Errno::TooBig)?.split_terminator('\0') {
            let path = path::join(path, name);
            let child = self.view.peek(&path).filter(|it| self.viewer.rights(&path, it).read);
            let value = &child.ok_or(Errno::Denied)?.value;
            if reply.len() > PAYLOAD_MAX {
                return Err(Errno::TooBig.into());
            } else if value.contains(&0) {
                return Err(Errno::Invalid.into());
            }
            reply.extend(terminated([name.as_bytes(), value]));
        }
        Ok(reply)
    }

    pub fn write(&mut self, path: &str, value: &[u8]) -> Outcome {
        let node = self.open(path, |rights| rights.write)?;
        self.within(value.len(), self.viewer.limits.value_size, Quota::ValueSize)?;
        match node {
            Some(node) => {
                let node = Node { value: value.into(), ..node };
                self.view.set(path, Some(node), Some(Reach::Ancestors))
            }
            None => self.create(path, value),
        }
    }

    pub fn mkdir(&mut self, path: &str) -> Outcome {
        match self.open(path, |rights| rights.write)? {
            Some(_) => Ok(()),
            None => self.create(path, &[]),
        }
    }

    /// Makes a node and its missing parents, with the list of the nearest that exists.
    fn create(&mut self, path: &str, value: &[u8]) -> Outcome {
        let (found, ancestor) = self.view.nearest(path)?;
        let (mut permissions, mut payer) = (ancestor.permissions.clone(), ancestor.payer);
        if !self.viewer.has_authority(path) {
            permissions[0].domain = self.viewer.me.id;
        }
        let ends = path.match_indices('/').map(|(end, _)| end).chain([path.len()]);
        for step in ends.filter(|&end| end > found.len()).map(|end| &path[..end]) {
            payer = self.viewer.payer(step, permissions[0].domain, payer);
            let node = Node::new(&permissions, payer);
            if step == path {
                let node = Node { value: value.into(), ..node };
                self.view.attach(step, node, Some(Reach::Ancestors))?;
            } else {
                self.view.attach(step, node, None)?;
            }
        }
        Ok(())
    }

    pub fn remove(&mut self, path: &str) -> Outcome {
        let node = self.open(path, |rights| rights.write);
        if self.hide_foreign(path, node)?.is_none() {
            let parent = path::split(path).and_then(|(parent, _)| self.view.peek(parent));
            return parent.map(drop).ok_or(Errno::Absent.into());
        }
        match path::in_home(path) {
            // A home goes with its domain.
            Some((_, "")) => Err(Errno::Denied.into()),
            _ => self.view.detach(path),
        }
    }

    pub fn set_permissions(&mut self, path: &str, list: &[Permission]) -> Outcome {
        let owner = list.first().ok_or(Errno::Invalid)?.domain;
        self.within(list.len(), self.viewer.limits.permissions, Quota::Permissions)?;
        if path.starts_with('@') {
            return Err(Errno::Denied.into());
        }
        let exists = self.view.peek(path).is_some();
        let node = self.open(path, |rights| if exists { rights.own } else { rights.write })?;
        let mut node = node.ok_or(Errno::Absent)?;
        if owner != node.owner() {
            if !self.viewer.may_give(path, owner) {
                return Err(Errno::OwnerFixed.into());
            }
            node.payer = self.viewer.payer(path, owner, node.payer);
        }
        node.permissions = list.into();
        self.view.set(path, Some(node), Some(Reach::Ancestors))
    }
}
