//! Finds an application and grants it a buffer, as `private_protocol::meeting` describes.

use std::hash::{BuildHasher, RandomState};
use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use linux_agent::{EventChannel, SharedPages};
use private_protocol::call::MAX_MESSAGE;
use private_protocol::meeting::{
    ANSWER_LENGTH, ANSWERED, CALL_LENGTH, CALLED, CANCELLED, CLOSED, MESSAGE, NOTICES, Notice,
    OFFER, Offer, PAGES,
};
use tainted::Tainted;
use xenstore_client::path::home;
use xenstore_client::{Client, Xenbus};

pub struct Application {
    store: Client<Xenbus>,
    node: String,
}

/// One session with an application.
pub struct Link<'a> {
    application: &'a mut Application,
    notice: Notice,
    offer: Offer,
    pub buffer: SharedPages,
    channel: EventChannel,
    /// The number of the latest call that has been taken.
    call: u32,
    is_replaced: bool,
}

impl Application {
    pub fn find(name: &str) -> Result<Self> {
        let mut store = Client::open().context("this is no Xen guest, or its user may not ask")?;
        let names = store.directory(NOTICES)?;
        if !names.iter().any(|known| known == name) {
            let known = if names.is_empty() { "none".into() } else { names.join(", ") };
            bail!("this guest has no private application {name:?}; it has: {known}");
        }
        for driver in ["evtchn", "gntalloc"] {
            let device = format!("/dev/xen/{driver}");
            ensure!(
                Path::new(&device).exists(),
                "{device} is missing; run `modprobe xen-{driver}`"
            );
        }
        let node = format!("{NOTICES}/{name}");
        store.watch(&node, NOTICES)?;
        Ok(Self { store, node })
    }

    pub fn notice(&mut self) -> Result<Option<Notice>> {
        while self.store.poll_event()?.is_some() {}
        Ok(self.store.read_as(&self.node)?)
    }

    /// Offers a session. If the application has ended, this waits for its next start.
    pub fn link(&mut self) -> Result<Link<'_>> {
        loop {
            let notice = self.notice()?;
            match notice.map(|notice| (notice, self.offer(notice))) {
                Some((notice, Ok((offer, buffer, channel)))) => {
                    let (application, call, is_replaced) = (self, 0, false);
                    return Ok(Link {
                        application,
                        notice,
                        offer,
                        buffer,
                        channel,
                        call,
                        is_replaced,
                    });
                }
                Some((notice, Err(error))) => {
                    self.withdraw(notice);
                    eprintln!("xoar-host: {error:#}; waiting for its next start")
                }
                None => {}
            }
            self.store.wait_event()?;
        }
    }

    fn offer(&mut self, notice: Notice) -> Result<(Offer, SharedPages, EventChannel)> {
        self.store.write(&offer_node(notice), "coming")?;
        ensure!(self.store.read_as(&self.node)? == Some(notice), "the application has gone");
        let channel = EventChannel::offer(notice.domid)?;
        let (buffer, grants) = SharedPages::give(notice.domid, PAGES)?;
        let grants = grants.try_into().map_err(|_| anyhow!("Linux gave too few grants"))?;
        let offer = Offer { session: RandomState::new().hash_one(0), port: channel.port(), grants };
        self.store.write(&offer_node(notice), offer.to_string())?;
        Ok((offer, buffer, channel))
    }

    /// Tells the Toolstack that no port is open. The node has gone if its application has.
    fn withdraw(&mut self, notice: Notice) {
        let _ = self.store.write(&offer_node(notice), "");
    }
}

fn offer_node(notice: Notice) -> String {
    format!("{}/{OFFER}", home(notice.domid))
}

impl Link<'_> {
    /// One of these is readable when [`Self::look`] has something to find.
    pub fn files(&self) -> [BorrowedFd<'_>; 2] {
        [self.channel.as_fd(), self.application.store.as_fd()]
    }

    /// Waits up to `limit` for news, takes them, and says whether the session goes on.
    pub fn look(&mut self, limit: Option<std::time::Duration>) -> Result<bool> {
        let has_news = self.application.store.has_events();
        let ready = if has_news { vec![true; 2] } else { linux_agent::wait(&self.files(), limit)? };
        if ready[1] {
            self.is_replaced |= self.application.notice()? != Some(self.notice);
        }
        if ready[0] {
            self.channel.clear()?;
        }
        Ok(!self.is_replaced && self.buffer.load_u32(CLOSED).is(0))
    }

    /// Waits for the next call. `None` is the end of the session.
    pub fn take<'b>(&mut self, to: &'b mut [u8; MAX_MESSAGE]) -> Result<Option<Tainted<&'b [u8]>>> {
        while self.look(None)? {
            let number = self.buffer.load_u32(CALLED).token();
            if std::mem::replace(&mut self.call, number) != number {
                let length = self.buffer.load_u32(CALL_LENGTH).at_most(MAX_MESSAGE as u32);
                let length = length.context("the application has sent a call that is too long")?;
                return Ok(Some(self.buffer.read_into(MESSAGE, &mut to[..length as usize])));
            }
        }
        Ok(None)
    }

    pub fn is_cancelled(&self) -> bool {
        self.buffer.load_u32(CANCELLED).is(self.call)
    }

    pub fn answer(&self, message: &[u8]) {
        self.buffer.write(MESSAGE, message);
        self.announce(message.len() as u32);
    }

    /// Tells the application that the buffer has an answer of that length.
    pub fn announce(&self, length: u32) {
        self.buffer.store_u32(ANSWER_LENGTH, length);
        self.buffer.store_u32(ANSWERED, self.call);
        // This fails only if the application has ended, which the next look finds out.
        let _ = self.channel.notify();
    }

    /// Fails if the session has ended for another `xoar-host`'s, since the two would take turns for ever.
    pub fn end(self) -> Result<()> {
        let Self { application, notice, offer, channel, is_replaced, .. } = self;
        drop(channel);
        let found = application.store.read_as::<String>(&offer_node(notice));
        let is_other = !is_replaced && matches!(found, Ok(Some(it)) if it != offer.to_string());
        ensure!(!is_other, "another xoar-host serves this application now");
        if is_replaced {
            application.withdraw(notice);
        }
        Ok(())
    }
}
