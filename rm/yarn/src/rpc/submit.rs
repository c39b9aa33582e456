//! Reserving an application's ID, and submitting under it.

use std::collections::BTreeMap;

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use creel_common::ids::AppId;
use creel_common::launch::FileSpec;
use creel_common::problem::{Code, Problem};
use creel_common::resource_request::LocalityLevel;
use creel_common::time::Span;
use creel_common::wire::{MasterSpec, Whoami};
use creel_common::yarn::{HOST_LABEL, LaunchContext, PORT_LABEL, racks};
use creel_hadoop::messages::{
    AskRow, Credentials, Empty, NewApplication, SubmissionContext, SubmitRequest, Token,
};
use creel_hadoop::{Class, Identity};
use creel_rm::service::access::{Caller, Right, Submitter};
use creel_scheduler::NodeView;

use super::Answer;
use super::client::Client;
use crate::ask_table::rows::{ANYWHERE, partition};
use crate::convert::{largest, submission};
use crate::gateways;
use crate::proxy::account_of;
use crate::submission::submit_as_yarn_would;
use crate::{hadoop_tokens, notes};

/// It travels in the master's launch, and has room for some 10,000 nodes.
const MAX_TABLE_BYTES: usize = 1 << 20;

pub async fn new_application(client: &Client<'_>, _: Empty) -> Answer<NewApplication> {
    let (id, node) = client.service.reserve_app_id(Submitter::of(client.caller.clone())?).await?;
    Ok(NewApplication { id: id.into(), maximum: (&largest(node)).into() })
}

pub async fn submit(
    client: &Client<'_>,
    SubmitRequest { context }: SubmitRequest,
) -> Answer<Empty> {
    let (submitter, id) = (Submitter::of(client.caller.clone())?, AppId::from(&context.id));
    if context.reservation.is_some() {
        return Err(Class::Yarn.saying("Creel has no reservations ahead of time"));
    }
    check_whose(client, &context.launch.tokens)?;
    let from = client.peer.address.ip().to_canonical().to_string();
    let mut kept = BTreeMap::from([(notes::SUBMITTED_FROM.to_owned(), from)]);
    let account = account_of(client.peer.ends()).await;
    kept.extend(account.map(|it| (notes::SUBMITTED_AS.to_owned(), it)));
    kept.extend(partition(&context.label)?.map(|it| (notes::LABEL.to_owned(), it.to_string())));
    let positive = |number: i64| u64::try_from(number).ok().filter(|it| *it > 0);
    let lifetime = context.timeouts.first().and_then(|it| positive(it.seconds));
    let priority = context.priority.as_ref().map(|it| it.value);
    let mut new = submission(&context.name, &context.queue, &context.kind, priority, &context.tags);
    new.on_behalf_of.clone_from(&client.acts_for);
    new.hadoop_tokens = Some(BASE64.encode(&context.launch.tokens));
    new.keep_hadoop_tokens = context.cancels_tokens == Some(false);
    new.max_lifetime = lifetime.map(|seconds| Span::from_secs(seconds.min(u32::MAX.into())));
    if context.is_unmanaged {
        kept.extend(
            context.keeps_containers.then(|| (notes::HANDS_OVER.to_owned(), String::new())),
        );
    } else {
        new.max_attempts = positive(context.max_attempts.into()).map(|most| most as u32);
        new.attempt_window = positive(context.attempt_window_ms).map(Span::from_millis);
        new.keep_containers = Some(context.keeps_containers);
        new.am = Some(master(client, id, context).await?);
    }
    match client.service.submit_under(submitter, id, new, kept, submit_as_yarn_would).await {
        Err(Problem { code: Code::LimitExceeded, field: Some(field), detail })
            if field == "resource" =>
        {
            Err(Class::InvalidResourceRequest.saying(detail))
        }
        result => Ok(result.map(|()| Empty {})?),
    }
}

/// A Hadoop client that has a token does not say whom it acts for, so the job could get the wrong owner.
fn check_whose(client: &Client<'_>, tokens: &[u8]) -> Answer<()> {
    let (Identity::Token(_), None) = (&client.peer.identity, &client.acts_for) else {
        return Ok(());
    };
    let cure = "run `creel yarn-env DIR --on-behalf-of USER` for each user, or sign in by Kerberos";
    let own = Whoami::of(client.caller.clone())?.user.map(|it| it.to_string()).unwrap_or_default();
    if matches!(&client.caller, Caller::User(_, may_act_for) if !may_act_for.is_empty()) {
        return Err(Class::Yarn.saying(format_args!(
            "{own} is a gateway, and this token does not say for whom it submits; {cure}"
        )));
    }
    match gateways::wrong_owner(tokens, &own)? {
        Some(cause) => Err(Class::Yarn.saying(format_args!("{cause}; {cure}"))),
        None => Ok(()),
    }
}

/// Adds what a master needs in order to call the cluster as a client does, and to know its racks.
async fn equip(
    client: &Client<'_>,
    launch: &mut LaunchContext,
    nodes: &[NodeView],
) -> Answer<Option<FileSpec>> {
    let credentials = Credentials::read(launch.credentials.as_deref().unwrap_or_default())?;
    if matches!(client.peer.identity, Identity::Token(_))
        && !credentials.each_token().any(Token::is_delegated)
    {
        let addresses = hadoop_tokens::addresses(client.service, client.peer.local_address).await?;
        launch.credentials = Some(credentials.with(hadoop_tokens::stand_in(addresses)).to_bytes());
    }
    let nodes = nodes.iter().map(|it| &*it.description);
    let table = racks::table(
        nodes.map(|it| (racks::hosts_of(&it.name, &it.address, &it.labels), &it.rack)),
    );
    if table.is_empty() || table.len() > MAX_TABLE_BYTES {
        return Ok(None);
    }
    launch.environment.insert(racks::VARIABLE.to_owned(), format!("$PWD/{}", racks::FILE));
    Ok(Some(FileSpec {
        path: Some(racks::FILE.to_owned()),
        content: Some(table),
        ..FileSpec::default()
    }))
}

async fn master(client: &Client<'_>, id: AppId, context: SubmissionContext) -> Answer<MasterSpec> {
    let SubmissionContext { launch, size, label, master_asks: rows, .. } = context;
    let anywhere = rows.iter().find(|row| row.place == ANYWHERE);
    let size = anywhere.map(|row| &row.size).or(size.as_ref());
    let own_label = partition(anywhere.and_then(|row| row.label.as_deref()).unwrap_or_default())?;
    let (nodes, mut launch) =
        (client.nodes().await?, launch.read()?.for_master(id, client.service.clock.now()));
    let racks = equip(client, &mut launch, &nodes).await?;
    let mut launch = launch.into_spec()?;
    launch.files = launch.files.iter().cloned().chain(racks).collect();
    Ok(MasterSpec {
        resources: size.map(|size| size.size()).transpose()?,
        launch: Some(launch),
        partition: own_label.or(partition(&label)?),
        needs_labels: Some(Vec::from_iter(PORT_LABEL.parse())),
        ..locality(&rows, &nodes, anywhere.is_none_or(|row| row.relax_locality))?
    })
}

fn locality(rows: &[AskRow], all: &[NodeView], is_relaxed: bool) -> Answer<MasterSpec> {
    Problem::check_limit("am_container_resource_request", rows.len(), 1000, "rows")?;
    let (mut nodes, mut racks) = (Vec::new(), Vec::new());
    for AskRow { place, relax_locality, .. } in rows.iter().filter(|row| row.place != ANYWHERE) {
        let refuse = |error| Class::InvalidResourceRequest.saying(error);
        match (place.starts_with('/'), relax_locality) {
            (true, true) => racks.push(place.parse().map_err(refuse)?),
            (true, false) => {}
            (false, _) => {
                match all.iter().find(|it| it.description.labels.named(HOST_LABEL) == Some(place)) {
                    Some(node) => nodes.push(node.description.name.clone()),
                    None => nodes.push(place.parse().map_err(refuse)?),
                }
            }
        }
    }
    let falls_back_to_racks = !is_relaxed && !nodes.is_empty() && !racks.is_empty();
    Ok(MasterSpec {
        nodes: Some(nodes),
        racks: Some(racks),
        relax_locality: Some(is_relaxed || falls_back_to_racks),
        relax_to: falls_back_to_racks.then_some(LocalityLevel::Rack),
        ..MasterSpec::default()
    })
}
