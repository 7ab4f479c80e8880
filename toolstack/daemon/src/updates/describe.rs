//! Puts the state of the host's images into the API's words.

use host_update::{Image, Reason, Report, Slots, Status};
use xoar_api::{GivenUp, HostImage, ImageState};

/// Lists the images in the order in which a boot looks at them.
pub fn images(slots: &Slots, report: &Report) -> Vec<HostImage> {
    let updates = slots.all().map(|(slot, image, status)| HostImage {
        name: image.name.clone(),
        on_medium: false,
        state: match status {
            Status::New => ImageState::Waiting,
            Status::Tried | Status::Started => ImageState::OnTrial,
            Status::Good => ImageState::Good,
            Status::GivenUp(_) => ImageState::GivenUp,
        },
        running: report.slot == Some(slot),
        next: slots.next() == Some(image),
        given_up: given_up(image, status),
    });
    let medium = HostImage {
        name: report.medium.name.clone(),
        on_medium: true,
        state: ImageState::Good,
        running: report.slot.is_none(),
        next: slots.next().is_none(),
        given_up: None,
    };
    updates.chain([medium]).collect()
}

pub fn given_up(image: &Image, status: Status) -> Option<GivenUp> {
    let Status::GivenUp(reason) = status else { return None };
    let message = match reason {
        Reason::Unseen => {
            "the boot medium did not try it; the firmware must let it read and write the disk"
        }
        Reason::Refused => "the boot medium could not verify or load it",
        Reason::Failed => {
            "it did not come up: it panicked, refused to boot, hung or lost power before its \
             Toolstack reached the disk; the serial line showed which"
        }
        Reason::Interrupted => "it came up, and the host was reset before it was confirmed",
        Reason::Unconfirmed => "it came up, and no client reached its API to confirm it in time",
        Reason::Withdrawn => "an administrator withdrew it",
        Reason::Superseded => "the boot medium is newer",
    };
    Some(GivenUp {
        image: image.name.clone(),
        reason: status.word().into(),
        message: message.into(),
    })
}
