//! Publishing: telling every rank of the job what has changed since the last time.

use std::collections::BTreeMap;

use super::announcement::Announcement;
use super::describe::describe;
use super::gather::{AllGather, Exchange};
use super::member::{LastPublish, Member};
use super::status::Status;
use crate::Result;
use crate::sys::sync::lock;

/// A rank whose `endpoints` is an error still takes part, so that the others do not wait for it.
pub(super) fn publish(
    member: &Member,
    endpoints: Result<Vec<u32>>,
    gather: &mut dyn AllGather,
) -> Result<()> {
    member.domain.check_usable()?;
    let _turn = member.publishing.take()?;
    // If this one fails, some ranks may not know it, so the next tells everything.
    let last = lock(&member.last_publish).take();
    let published = exchange(
        member,
        endpoints,
        last,
        Exchange::new(gather, member.rank, member.size),
    );
    *lock(&member.last_publish) = Some(published.map_err(|error| error.context("cannot publish"))?);
    Ok(())
}

fn exchange(
    member: &Member,
    endpoints: Result<Vec<u32>>,
    last: Option<LastPublish>,
    mut exchange: Exchange<'_>,
) -> Result<LastPublish> {
    let described = endpoints.and_then(|named| describe(member, &named));
    let mine = described
        .as_ref()
        .map(|(whole, _)| whole)
        .map_err(Clone::clone);
    let changes = last.as_ref().map(|last| {
        (
            last.history,
            mine.clone().map(|whole| changes(whole, &last.told)),
        )
    });
    let mut history =
        crc32fast::Hasher::new_with_initial(last.as_ref().map_or(0, |last| last.history));
    let bodies = match exchange.try_changes(changes)? {
        Some(bodies) => bodies,
        None => {
            history.reset();
            exchange.run(mine.map(Announcement::to_bytes))?
        }
    };
    let (whole, own) = described?;
    let read = |body: Vec<u8>| {
        history.update(&body);
        let announced = (!body.is_empty())
            .then(|| Announcement::from_bytes(&body))
            .transpose()?;
        announced
            .iter()
            .try_for_each(|announced| member.check_fabric(announced))
            .map(|()| announced)
    };
    let all = bodies.into_iter().map(read).collect::<Result<_>>()?;
    for replaced in member.directory.update_job(all, &own) {
        member.engine.change(|engine| engine.hang_up_on(replaced))?;
    }
    Ok(LastPublish {
        history: history.finalize(),
        told: whole,
    })
}

/// No bytes, if nothing has changed.
fn changes(whole: &Announcement, last: &Announcement) -> Vec<u8> {
    let gone = last
        .endpoints
        .iter()
        .map(|&(index, _)| (index, Status::Destroyed));
    let mut changed = BTreeMap::from_iter(gone.chain(whole.endpoints.iter().cloned()));
    for (index, before) in &last.endpoints {
        if changed.get(index) == Some(before) {
            changed.remove(index);
        }
    }
    if changed.is_empty() && whole.count == last.count {
        return Vec::new();
    }
    let endpoints = changed.into_iter().collect();
    Announcement {
        identity: None,
        endpoints,
        ..*whole
    }
    .to_bytes()
}
