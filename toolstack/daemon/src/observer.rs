//! Passes on what the guests' lifecycle reports: to the event stream, the log and the screens.

use std::fmt;
use std::sync::Arc;

use xoar_api::EventKind;
use xoar_guests::domain::Domain;

use crate::console::screen::Screens;
use crate::events::Events;

pub struct Observer {
    events: Arc<Events>,
    screens: Arc<Screens>,
}

impl Observer {
    pub fn new(events: &Arc<Events>, screens: &Arc<Screens>) -> Self {
        Self { events: events.clone(), screens: screens.clone() }
    }
}

impl xoar_guests::host::Observer for Observer {
    fn event(&self, kind: EventKind, subject: &str, detail: &str) {
        self.events.announce(kind, subject, detail);
    }

    fn log(&self, line: fmt::Arguments) {
        linux_agent::write_log(line);
    }

    fn forgotten(&self) {
        self.events.ring();
    }

    fn destroying(&self, domain: Domain) {
        self.screens.close(domain);
    }
}
