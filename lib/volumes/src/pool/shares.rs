//! What each Toolstack uses of the pool, and what it may use.
//!
//! Volumes share blocks only with those of the same owner, so each block and each node of a map
//! has one account that pays for it, once.

use super::roots::{Array, FAN_OUT, Total, number};
use super::{Pool, damaged};
use crate::protocol::Space;
use crate::store::PAGE;
use crate::{BLOCK, Error, Owner};

const ACCOUNT_WORDS: usize = 6;
const _: () = assert!(FAN_OUT.is_multiple_of(ACCOUNT_WORDS as u64));
const MAX_ACCOUNTS: u64 = 256;

/// How the pool is divided. By default any owner may use all that is free.
#[derive(Clone, Default)]
pub struct Policy {
    /// These are all the owners that may use the pool, each with its quota if it has one.
    pub quotas: Vec<(Owner, Option<u64>)>,
    /// Whether their shares may add up to more than the pool holds.
    pub overcommit: bool,
}

/// Its sizes are in bytes.
#[derive(Clone, Copy)]
pub struct Account {
    pub index: u64,
    pub owner: Owner,
    pub used: u64,
    /// Its converted volumes had this much when they were converted.
    pub converted: u64,
    pub volumes: u64,
    /// This links to the last of its volumes that were deleted and still have blocks.
    pub deleted: u64,
    /// Those map this much.
    pub freeing: u64,
}

impl Policy {
    fn keeps_apart(&self, owner: Owner) -> bool {
        !self.overcommit && self.quotas.iter().any(|it| it.0 == owner)
    }

    /// An owner with a quota gets that, or its part of the pool if the quotas are too large for it.
    /// The others keep what their converted volumes have, and divide the rest evenly.
    fn share(&self, owner: Owner, size: u64, accounts: &[Account]) -> u64 {
        let quota_of = |owner| self.quotas.iter().find(|it| it.0 == owner).map(|it| it.1);
        let Some(quota) = quota_of(owner) else { return size };
        if self.overcommit {
            return quota.unwrap_or(size).min(size);
        }
        let converted =
            |owner| accounts.iter().find(|it| it.owner == owner).map_or(0, |it| it.converted);
        // What a former Toolstack has left is nobody's to use.
        let strangers = accounts.iter().filter(|it| quota_of(it.owner).is_none());
        let size = size.saturating_sub(strangers.map(|it| it.used).sum());
        let (mut promised, mut kept, mut others) = (0, 0, 0);
        for &(owner, quota) in &self.quotas {
            promised += quota.map_or(0, |quota| quota.min(size).saturating_sub(converted(owner)));
            kept += converted(owner);
            others += u64::from(quota.is_none());
        }
        let (rest, own) = (size.saturating_sub(kept), converted(owner));
        match quota.map(|quota| quota.min(size)) {
            Some(quota) if promised <= rest || quota <= own => quota,
            Some(quota) => {
                own + (u128::from(quota - own) * u128::from(rest) / u128::from(promised)) as u64
            }
            None => own + rest.saturating_sub(promised) / others,
        }
    }
}

impl Pool {
    pub(super) fn account(&mut self, index: u64) -> Result<Account, Error> {
        if index >= MAX_ACCOUNTS {
            return Err(damaged("an account that is none"));
        }
        let words: [u64; ACCOUNT_WORDS] =
            self.read(Array::Accounts, index * ACCOUNT_WORDS as u64)?;
        words[1..].iter().try_for_each(|word| number(*word).map(drop))?;
        let [owner, used, converted, volumes, deleted, freeing] = words;
        Ok(Account {
            index,
            owner: Owner(owner.to_le_bytes()),
            used,
            converted,
            volumes,
            deleted,
            freeing,
        })
    }

    pub(super) fn save_account(&mut self, account: &Account) -> Result<(), Error> {
        let Account { index, owner, used, converted, volumes, deleted, freeing } = *account;
        let words = [u64::from_le_bytes(owner.0), used, converted, volumes, deleted, freeing];
        self.write(Array::Accounts, index * ACCOUNT_WORDS as u64, &words)
    }

    pub(super) fn accounts(&mut self) -> Result<Vec<Account>, Error> {
        (0..self.total(Total::Accounts)?).map(|index| self.account(index)).collect()
    }

    /// Returns every owner that has ever had a volume in the pool.
    pub fn owners(&mut self) -> Result<Vec<Owner>, Error> {
        Ok(self.accounts()?.iter().map(|account| account.owner).collect())
    }

    pub(super) fn account_of(&mut self, owner: Owner) -> Result<Option<u64>, Error> {
        Ok(self.accounts()?.iter().find(|it| it.owner == owner).map(|it| it.index))
    }

    pub(super) fn open_account(&mut self, owner: Owner) -> Result<u64, Error> {
        if let Some(index) = self.account_of(owner)? {
            return Ok(index);
        }
        self.need_pages()?;
        let index = self.total(Total::Accounts)?;
        let account = Account { owner, ..self.account(index)? };
        self.save_account(&account)?;
        self.add_to_total(Total::Accounts, 1).map(|()| index)
    }

    pub(super) fn charge(&mut self, index: u64, bytes: i64) -> Result<(), Error> {
        let account = self.account(index)?;
        self.save_account(&Account { used: account.used.saturating_add_signed(bytes), ..account })?;
        self.add_to_total(Total::Used, bytes)
    }

    pub(super) fn charge_map_pages(&mut self, index: u64, pages: i64) -> Result<(), Error> {
        let former = number(self.read_one(Array::FormerMapPages, index)?)?;
        if former > 0 || pages < 0 {
            self.write(Array::FormerMapPages, index, &[former.saturating_add_signed(-pages)])?;
        }
        self.add_to_total(Total::MapPages, pages)?;
        self.charge(index, pages * PAGE as i64)
    }

    /// Returns the pool's size, and how much it has lost to the pages of former maps.
    ///
    /// A part of the disks is kept back for the pages that no account pays for. It is enough for
    /// a pool that is full of shared blocks, so that those pages take nothing from any share.
    fn size(&mut self) -> Result<(u64, u64), Error> {
        let all = self.total(Total::Blocks)?.saturating_mul(BLOCK);
        let pages = self.total(Total::PageBlocks)?.saturating_mul(BLOCK);
        let unpaid = pages.saturating_sub(self.total(Total::MapPages)?.saturating_mul(PAGE as u64));
        let kept_back = (all / 1024).max((all / 8).min(8 << 20));
        let without = |bytes| number(all.saturating_sub(bytes) / BLOCK * BLOCK);
        let size = without(kept_back.max(unpaid))?;
        Ok((size, without(kept_back)? - size))
    }

    /// What the pool has lost comes out of the shares of those whose maps had the pages.
    fn share(&mut self, owner: Owner, accounts: &[Account]) -> Result<(u64, u64), Error> {
        let ((size, lost), mut blamed, mut own) = (self.size()?, 0, 0);
        for account in accounts.iter().filter(|_| lost > 0) {
            if self.policy.keeps_apart(account.owner) && self.policy.keeps_apart(owner) {
                let former = self.read_one(Array::FormerMapPages, account.index)?;
                let part = former.saturating_mul(PAGE as u64).min(lost);
                blamed += part;
                own += if account.owner == owner { part } else { 0 };
            }
        }
        let share = self.policy.share(owner, size + blamed.min(lost), accounts);
        Ok((size, share.saturating_sub(own)))
    }

    pub fn space(&mut self, owner: Owner) -> Result<Space, Error> {
        let accounts = self.accounts()?;
        let (size, share) = self.share(owner, &accounts)?;
        let free = size.saturating_sub(self.total(Total::Used)?);
        let own = accounts.iter().find(|it| it.owner == owner);
        let [used, freeing, volumes] = own.map_or([0; 3], |it| [it.used, it.freeing, it.volumes]);
        let available = share.saturating_sub(used).min(free);
        Ok(Space {
            size,
            free,
            share,
            used,
            available,
            freeing: freeing.min(used),
            volumes,
            paused: 0,
        })
    }

    /// Fails unless an account may take that many bytes more.
    pub(super) fn admit(&mut self, index: u64, wanted: u64) -> Result<(), Error> {
        let owner = self.account(index)?.owner;
        let available = self.space(owner)?.available;
        if wanted <= available { Ok(()) } else { Err(Error::Full { wanted, available }) }
    }

    /// Says for each owner how many twentieths of its room it uses.
    pub fn levels(&mut self) -> Result<Vec<u64>, Error> {
        let accounts = self.accounts()?;
        let level = |account: Account| {
            let Space { used, available, .. } = self.space(account.owner)?;
            Ok((20 * used).checked_div(used + available).unwrap_or(20))
        };
        accounts.into_iter().map(level).collect()
    }
}
