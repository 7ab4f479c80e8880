//! Carries out what Logic makes of a request, always as the client that sent it.
//! Trusts nothing that Logic says.

use crate::client::Client;
use crate::draft::{Bounds, DRAFT_OVERHEAD, Draft, View};
use crate::ledger::Usage;
use crate::nodes::Actor;
use crate::quota::{Quota, Refusal};
use crate::rights::Viewer;
use crate::store::Store;
use alloc::{string::ToString, vec::Vec};
use tainted::Tainted;
use xenstore_mailbox::{Command, Job, Query, Step, decode};
use xenstore_wire::{DomId, Errno, Message, terminated};

type Outcome<T = Vec<u8>> = Result<T, Refusal>;

/// Whose request is being served, from State's own records.
#[derive(Clone, Copy)]
struct Caller {
    id: DomId,
    /// 0 for none.
    transaction: u32,
}

impl Store {
    /// `None` if Logic failed, in which case nothing has changed.
    pub(crate) fn serve(
        &mut self,
        id: DomId,
        request: &Message,
        logic: &mut impl FnMut(&Job) -> Option<Tainted<Vec<u8>>>,
    ) -> Option<Outcome> {
        let caller = Caller { id, transaction: request.header.transaction };
        let (kind, payload) = (request.header.kind, &request.payload[..]);
        let mut job = Job { client: id, kind, payload, answer: None };
        loop {
            let body = logic(&job)?;
            // Decoding gives the step its shape; each operation checks its own arguments.
            let step = body.as_ref().validate(|body| decode(body).ok_or(())).ok()?;
            let answer = match step {
                Step::Do(command) => return Some(self.execute(caller, command)),
                Step::Refuse(errno) => return Some(Err(errno.into())),
                Step::Reply(payload) => return Some(Ok(payload)),
                Step::Ask(_) if job.answer.is_some() => return None,
                Step::Ask(Query::Permissions { path }) => {
                    self.act(caller, |a| a.permissions(&path))
                }
                Step::Ask(Query::Children { path, offset }) => {
                    self.act(caller, |actor| actor.children(&path, offset))
                }
            };
            match answer {
                Ok(answer) => job.answer = Some(answer),
                Err(refusal) => return Some(Err(refusal)),
            }
        }
    }

    fn client(&mut self, id: DomId) -> Outcome<&mut Client> {
        Ok(self.clients.get_mut(&id).ok_or(Errno::Absent)?)
    }

    fn execute(&mut self, caller: Caller, command: Command) -> Outcome {
        let id = caller.id;
        match command {
            Command::Read(path) => {
                if let Some(value) = self.counter(id, &path) {
                    return Ok(value.into());
                }
                return self.act(caller, |actor| actor.read(&path));
            }
            Command::ReadChildren(path) => {
                if self.client(id)?.domain.is_guest() || caller.transaction != 0 {
                    return Err(Errno::Unsupported.into());
                }
                return self.act(caller, |actor| actor.read_children(&path));
            }
            Command::Begin => return self.begin(caller),
            Command::IsIntroduced(other) => {
                let viewer = self.toolstack(id)?;
                let known = viewer.manages(other) || viewer.uses(other);
                return Ok(terminated([if known { "T" } else { "F" }]));
            }
            Command::Introduce(guest) if self.toolstack(id)?.manages(guest) => {}
            Command::Introduce(guest) if self.turned_away.get(&guest) == Some(&id) => {
                return Err(Errno::NoMemory.into());
            }
            Command::Introduce(_) => return Err(Errno::Absent.into()),
            Command::Write(path, value) => self.act(caller, |actor| actor.write(&path, value))?,
            Command::Mkdir(path) => self.act(caller, |actor| actor.mkdir(&path))?,
            Command::Remove(path) => self.act(caller, |actor| actor.remove(&path))?,
            Command::SetPermissions(path, list) => {
                self.act(caller, |actor| actor.set_permissions(&path, &list))?;
            }
            Command::Watch { path, token, relative } => self.watch(id, &path, token, relative)?,
            Command::Unwatch(path, token) => self.unwatch(id, &path, token)?,
            Command::ResetWatches => self.reset_watches(id),
            Command::Abort => drop(self.end(caller)?),
            Command::Commit => {
                let draft = self.end(caller)?;
                self.commit(id, draft)?;
            }
        }
        Ok(terminated(["OK"]))
    }

    fn toolstack(&self, id: DomId) -> Result<Viewer<'_>, Errno> {
        Viewer::new(&self.clients, id).filter(|viewer| viewer.is_toolstack()).ok_or(Errno::Denied)
    }

    /// Runs an operation in the caller's transaction, or else by itself.
    fn act<T>(
        &mut self,
        caller: Caller,
        work: impl FnOnce(&mut Actor) -> Outcome<T>,
    ) -> Outcome<T> {
        let Caller { id, transaction } = caller;
        let room = self.ledger.room(id).max(0) as usize;
        let client = self.client(id)?;
        let (mut draft, bounds) = if transaction == 0 {
            (Draft::default(), None)
        } else {
            let draft = client.transactions.remove(&transaction).ok_or(Errno::Absent)?;
            let entries = client.limits.transaction_nodes;
            let bounds = Bounds { holder: id, entries, size: draft.size + room };
            (draft, Some(bounds))
        };
        let size_before = draft.size;
        let viewer = Viewer::new(&self.clients, id).ok_or(Errno::Absent)?;
        let view = View { tree: &self.tree, draft: &mut draft, bounds };
        let outcome = work(&mut Actor { viewer, view });
        self.work += draft.size.saturating_sub(size_before) + core::mem::take(&mut draft.walked);
        if transaction == 0 {
            return outcome.and_then(|value| self.commit(id, draft).map(|()| value));
        }
        // A refused list changes nothing; any other quota may have stopped a change half-way.
        if matches!(outcome, Err(Refusal::Over(_, quota)) if quota != Quota::Permissions) {
            draft.doomed = Some(Errno::NoMemory);
        }
        self.ledger.book(id, -Usage::bytes(size_before));
        self.ledger.book(id, Usage::bytes(draft.size));
        self.client(id)?.transactions.insert(transaction, draft);
        outcome
    }

    fn begin(&mut self, Caller { id, transaction }: Caller) -> Outcome {
        let client = self.client(id)?;
        if transaction != 0 {
            let nested = client.transactions.contains_key(&transaction);
            return Err(if nested { Errno::Busy } else { Errno::Absent }.into());
        }
        if client.transactions.len() >= client.limits.transactions {
            return Err(Refusal::Over(id, Quota::Transactions));
        }
        self.ledger.charge(id, Usage::bytes(DRAFT_OVERHEAD), false)?;
        let Client { transactions, last_transaction: last, .. } = self.client(id)?;
        *last = last.wrapping_add(1);
        while *last == 0 || transactions.contains_key(last) {
            *last = last.wrapping_add(1);
        }
        transactions.insert(*last, Draft::default());
        let reply = terminated([last.to_string()]);
        self.transacting.insert(id);
        Ok(reply)
    }

    fn end(&mut self, Caller { id, transaction }: Caller) -> Outcome<Draft> {
        let transactions = &mut self.client(id)?.transactions;
        let draft = transactions.remove(&transaction).ok_or(Errno::Absent)?;
        if transactions.is_empty() {
            // An emptied map would keep its first node.
            transactions.clear();
            self.transacting.remove(&id);
        }
        self.ledger.book(id, -Usage::bytes(DRAFT_OVERHEAD + draft.size));
        self.work += draft.size;
        Ok(draft)
    }

    /// Drops a client's watches and, as `RESET_WATCHES` demands, its transactions.
    pub(crate) fn reset_watches(&mut self, id: DomId) {
        self.unwatch_all(id);
        self.transacting.remove(&id);
        let Ok(client) = self.client(id) else { return };
        for draft in core::mem::take(&mut client.transactions).into_values() {
            self.ledger.book(id, -Usage::bytes(DRAFT_OVERHEAD + draft.size));
        }
    }
}
