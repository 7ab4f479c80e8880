//! Which Nodes each constraint group has, and whose turn it is to ask for a room.
//!
//! For a Pod with an affinity to other Pods, the scheduler reads every Pod of the cluster. So most
//! rooms have none, and name Nodes that their group has already. A group asks for one room at a
//! time, since a burst would otherwise find no such Node, or overfill the ones that it names.

use std::collections::{HashMap, HashSet, VecDeque};
use std::sync::{Mutex, MutexGuard};
use std::time::{Duration, Instant};

use kube::ResourceExt;

use crate::names::{self, GROUP};
use crate::resources::{Guest, Pod};
use crate::watches::Cache;

/// A turn ends after this, even if the scheduler has not answered.
const LONGEST_TURN: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct Groups {
    nodes: Mutex<Nodes>,
    /// Only a group in which a Guest has the turn is in here.
    lines: Mutex<HashMap<String, Line>>,
}

#[derive(Default)]
struct Nodes {
    /// For each Node, the groups of its rooms by their names.
    rooms: HashMap<String, HashMap<String, String>>,
    /// The Node that a room has last come to or left is the last.
    of_group: HashMap<String, Vec<String>>,
}

/// Guests go by the names of their VMs here.
struct Line {
    first: String,
    since: Instant,
    /// It may still have Guests that have left `waiting`.
    order: VecDeque<String>,
    waiting: HashSet<String>,
}

impl Nodes {
    /// Says whether that is news.
    fn note(&mut self, pod: &Pod, exists: bool) -> bool {
        let (Some(node), Some(group)) = (&pod.spec.node_name, pod.labels().get(GROUP)) else {
            return false;
        };
        let rooms = self.rooms.entry(node.clone()).or_default();
        let is_news = match exists {
            true => rooms.insert(pod.name_any(), group.clone()).is_none(),
            false => rooms.remove(&pod.name_any()).is_some(),
        };
        if is_news {
            let nodes = self.of_group.entry(group.clone()).or_default();
            nodes.retain(|it| it != node);
            nodes.extend(rooms.values().any(|it| it == group).then(|| node.clone()));
            if nodes.is_empty() {
                self.of_group.remove(group);
            }
        }
        if rooms.is_empty() {
            self.rooms.remove(node);
        }
        is_news
    }
}

impl Line {
    /// The Guest that gets the turn after `first`.
    fn next(&self) -> Option<&str> {
        self.order.iter().find(|it| self.waiting.contains(*it)).map(String::as_str)
    }

    /// Gives the turn to the next Guest, and says whether there is one. It wakes the one after too.
    fn advance(&mut self, guests: &Cache<Guest>) -> bool {
        while let Some(vm) = self.order.pop_front() {
            if self.waiting.remove(&vm)
                && let Some((namespace, name)) = names::guest_of(&vm)
                && guests.get(Some(namespace), name).is_some()
            {
                guests.wake(Some(namespace), name);
                let next = self.next().and_then(names::guest_of);
                next.inspect(|(namespace, name)| guests.wake(Some(namespace), name));
                (self.first, self.since) = (vm, Instant::now());
                return true;
            }
        }
        false
    }
}

impl Groups {
    fn nodes(&self) -> MutexGuard<'_, Nodes> {
        self.nodes.lock().unwrap()
    }

    /// Takes note of a Pod that was written or removed. A room that is bound ends its Guest's turn.
    pub fn note(&self, pod: &Pod, exists: bool, guests: &Cache<Guest>) {
        let is_news = self.nodes().note(pod, exists);
        if let (Some(group), Some(vm)) = (pod.labels().get(GROUP), pod.annotations().get(names::VM))
            && is_news
            && exists
        {
            self.end_turn(group, vm, guests);
        }
    }

    pub fn note_all(&self, pods: &Cache<Pod>) {
        let mut nodes = self.nodes();
        *nodes = Nodes::default();
        for pod in pods.store.state() {
            nodes.note(&pod, true);
        }
    }

    /// Returns up to `count` of a group's Nodes. Those that have changed last are the likeliest
    /// to have room.
    pub fn nodes_of(&self, group: &str, count: usize, suits: impl Fn(&str) -> bool) -> Vec<String> {
        let nodes = self.nodes();
        let all = nodes.of_group.get(group).into_iter().flatten().rev();
        all.filter(|node| suits(node)).take(count).cloned().collect()
    }

    pub fn has_another(&self, node: &str, group: &str) -> bool {
        self.nodes().rooms.get(node).is_some_and(|rooms| rooms.values().any(|it| it != group))
    }

    /// Says whether it is that Guest's turn. If not, the Guest is woken when it is.
    pub fn take_turn(&self, group: &str, vm: &str) -> bool {
        let mut lines = self.lines.lock().unwrap();
        let line = lines.entry(group.into()).or_insert_with(|| Line {
            first: vm.into(),
            since: Instant::now(),
            order: VecDeque::new(),
            waiting: HashSet::new(),
        });
        if line.first != vm && line.waiting.insert(vm.into()) {
            line.order.push_back(vm.into());
        }
        line.first == vm
    }

    /// As [`Self::take_turn`], but it is enough that the Guest's turn is the next.
    pub fn approach_turn(&self, group: &str, vm: &str) -> bool {
        self.take_turn(group, vm)
            || self.lines.lock().unwrap().get(group).is_some_and(|line| line.next() == Some(vm))
    }

    /// Takes a Guest out of its group's line, if it is in it.
    pub fn end_turn(&self, group: &str, vm: &str, guests: &Cache<Guest>) {
        let mut lines = self.lines.lock().unwrap();
        let Some(line) = lines.get_mut(group) else { return };
        line.waiting.remove(vm);
        if line.first == vm && !line.advance(guests) {
            lines.remove(group);
        }
    }

    pub fn end_long_turns(&self, guests: &Cache<Guest>) {
        let mut lines = self.lines.lock().unwrap();
        lines.retain(|_, line| line.since.elapsed() < LONGEST_TURN || line.advance(guests));
    }
}
