//! Which open devices hold which volumes.

use std::collections::BTreeSet;

use backend::DeviceId;
use volumes::Use;

/// Each is a volume, whether the device may write it, and the device.
pub struct Claims<V>(BTreeSet<(V, bool, DeviceId)>);

impl<V> Default for Claims<V> {
    fn default() -> Self {
        Self(BTreeSet::new())
    }
}

impl<V: Copy + Ord> Claims<V> {
    pub fn add(&mut self, volume: V, writable: bool, id: DeviceId) {
        self.0.insert((volume, writable, id));
    }

    pub fn remove(&mut self, volume: V, writable: bool, id: DeviceId) {
        self.0.remove(&(volume, writable, id));
    }

    /// The devices that write a volume, and with `readers_too` all that have it.
    pub fn holders(&self, volume: V, readers_too: bool) -> impl Iterator<Item = DeviceId> {
        let from = self.0.range((volume, !readers_too, *DeviceId::all_of(0).start())..);
        from.take_while(move |(held, ..)| *held == volume).map(|(.., id)| *id)
    }

    /// The domains whose claims stand in the way of a new one. A reader has to look only at the
    /// writers, so it costs nothing that many guests read one volume.
    pub fn rivals(&self, volume: V, writable: bool) -> impl Iterator<Item = u16> {
        self.holders(volume, writable).map(|id| id.domid)
    }

    pub fn use_of(&self, volume: V) -> Use {
        match [false, true].map(|writable| self.rivals(volume, writable).next().is_some()) {
            [true, _] => Use::Write,
            [false, true] => Use::Read,
            [false, false] => Use::Unused,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn id(domid: u16) -> DeviceId {
        DeviceId { domid, number: 0 }
    }

    #[test]
    fn a_writer_has_every_holder_as_its_rival_and_a_reader_only_the_writers() {
        let mut claims = Claims::default();
        claims.add(8, false, id(1));
        claims.add(9, true, id(2));
        let rivals = |volume, writable| Vec::from_iter(claims.rivals(volume, writable));
        assert_eq!([rivals(8, false), rivals(8, true)], [vec![], vec![1]]);
        assert_eq!([rivals(9, false), rivals(9, true)], [[2], [2]]);
        assert!([7, 8, 9].map(|it| claims.use_of(it)) == [Use::Unused, Use::Read, Use::Write]);
    }

    #[test]
    fn a_reader_comes_and_goes_at_the_same_cost_beside_any_number_of_others() {
        instruction_counter::assert_flat(|others| {
            let mut claims = Claims::default();
            (0..others).for_each(|domid| claims.add(8, false, id(domid + 10)));
            move || {
                assert_eq!(claims.rivals(8, false).next(), None);
                claims.add(8, false, id(5));
                claims.remove(8, false, id(5));
            }
        });
    }
}
