//! Snapshots, clones and reverts, each of which gives a volume the root of another's map.
//! Trusts nothing in a request.

use super::Pool;
use super::catalog::{Record, State};
use super::requests::{Asker, changeable, thin};
use crate::protocol::Pair;
use crate::{Error, MAX_TOGETHER, Origin, Stamp};

/// Refuses pairs whose outcome would depend on their order. No other pair may name a target, nor a
/// source that is consumed.
fn check(pairs: &[Pair], consume: bool) -> Result<(), Error> {
    if pairs.len() > MAX_TOGETHER {
        return Err(Error::TooManyTogether);
    }
    let names = || pairs.iter().flat_map(|pair| [&pair.source, &pair.target]);
    let sources = pairs.iter().map(|pair| &pair.source).filter(|_| consume);
    let mut changed = pairs.iter().map(|pair| &pair.target).chain(sources);
    let twice = changed.find(|name| names().filter(|other| other == name).count() > 1);
    twice.map_or(Ok(()), |name| Err(Error::Twice(name.clone())))
}

impl Pool {
    pub(super) fn copy_all(
        &mut self,
        asker: Asker,
        pairs: &[Pair],
        read_only: bool,
        complete: bool,
    ) -> Result<(), Error> {
        if let Some(pair) = pairs.iter().find(|pair| pair.source == pair.target) {
            return self
                .existing(asker.owner, &pair.source)
                .and(Err(Error::Exists(pair.target.clone())));
        }
        check(pairs, false)?;
        (0..).zip(pairs).try_for_each(|(index, pair)| {
            let asker = Asker { id: asker.id.wrapping_add(index), ..asker };
            self.copy(asker, pair, read_only, complete)
        })
    }

    fn copy(
        &mut self,
        asker: Asker,
        pair: &Pair,
        read_only: bool,
        complete: bool,
    ) -> Result<(), Error> {
        if self.claim(asker, &pair.target, asker.id)?.is_some() {
            return Ok(());
        }
        let mut source = thin(self.existing(asker.owner, &pair.source)?)?;
        if complete && source.state != State::Complete {
            return Err(Error::Incomplete(pair.source.clone()));
        }
        if read_only && source.stamp.is_none() {
            source.stamp = Some(Stamp::random()?);
            self.save(&source)?;
        }
        let mut copy = Record::new(source.account, asker.id, &pair.target, source.bytes)?;
        (copy.root, copy.mapped, copy.stamp) = (source.root, source.mapped, source.stamp);
        (copy.source, copy.read_only) = (Some(source.id), read_only);
        copy.origin = source.origin.elsewhere();
        copy.state = if complete { State::Complete } else { State::Unfinished };
        self.place(&mut copy)?;
        self.add_reference(source.root)?;
        self.list(&mut copy)
    }

    pub(super) fn revert_all(
        &mut self,
        asker: Asker,
        pairs: &[Pair],
        consume: bool,
    ) -> Result<(), Error> {
        check(pairs, consume)?;
        pairs.iter().try_for_each(|pair| self.revert(asker, pair, consume))
    }

    fn revert(&mut self, asker: Asker, pair: &Pair, consume: bool) -> Result<(), Error> {
        let mut target = changeable(self.existing(asker.owner, &pair.target)?)?;
        if target.reverted_by == asker.id && asker.id != 0 {
            return Ok(());
        }
        asker.unused(&target)?;
        let mut old = thin(self.existing(asker.owner, &pair.source)?)?;
        std::mem::swap(&mut target.root, &mut old.root);
        std::mem::swap(&mut target.mapped, &mut old.mapped);
        (target.bytes, target.stamp, target.reverted_by) = (old.bytes, old.stamp, asker.id);
        if old.origin == Origin::PRIVATE {
            target.origin = old.origin;
        }
        // Only a volume that has all of its blocks and no others is reserved.
        target.reserved &= target.mapped == target.blocks();
        self.save(&target)?;
        if consume {
            asker.unused(&old)?;
            self.unlist(old.slot)?;
        } else {
            self.place(&mut old)?;
            self.add_reference(target.root)?;
        }
        self.doom(old)
    }
}
