//! What is kept for an application: its job, the trees that it needs, and its containers' outputs and logs.

use std::path::Path;

use creel_common::content::{ContentHash, Entry, EntryKind, MAX_LISTED_CHUNKS};
use creel_common::ids::{AppId, ContainerId};
use creel_common::names::UserName;
use creel_common::problem::{Code, Problem};
use creel_common::server::log_file;
use creel_common::server::{check_room_to_stream, release_permit};
use creel_common::task::TaskAttempt;
use creel_common::text::quoted;
use creel_common::wire::LogFile;
use creel_common::wire::{
    HoldCall, LogState, LogsQuery, Outputs, Page, PageQuery, ResultKind, ResultsCall,
};

use super::Pieces;
use super::trees::Survey;
use crate::service::access::{AppOwner, JoinedNode};
use crate::service::paging::Paging;
use crate::service::{Service, store_failed};
use crate::store::{Kept, ResultRecord};

impl Service {
    pub async fn hold(&self, owner: AppOwner, HoldCall { trees }: HoldCall) -> Result<(), Problem> {
        let survey = self.survey_submission(&owner.user, trees).await?;
        self.keep(owner.app, &survey, Vec::new()).await
    }

    /// What a submission names, once it is known to be there.
    pub(in crate::service) async fn survey_submission(
        &self,
        user: &UserName,
        mut trees: Vec<ContentHash>,
    ) -> Result<Survey, Problem> {
        trees.sort_unstable();
        trees.dedup();
        Problem::check_limit("trees", trees.len(), MAX_LISTED_CHUNKS, "trees")?;
        if trees.is_empty() {
            return Ok(Survey::default());
        }
        let located =
            |it: Problem| if it.code == Code::StorageFailed { it } else { it.at("trees") };
        self.survey(user, &trees).await.map_err(located)
    }

    pub(in crate::service) async fn keep_submission(
        &self,
        app: AppId,
        survey: &Survey,
        job: Option<ContentHash>,
    ) -> Result<(), Problem> {
        let job = job.map(|tree| ResultRecord { kept: Kept::Job, tree, outputs: None });
        self.keep(app, survey, Vec::from_iter(job)).await
    }

    async fn keep(
        &self,
        app: AppId,
        survey: &Survey,
        records: Vec<ResultRecord>,
    ) -> Result<(), Problem> {
        let is_kept =
            self.store.keep_results(app, &survey.packs, records).await.map_err(store_failed)?;
        let detail = "some of its files were removed from the store meanwhile; send them again";
        is_kept.then_some(()).ok_or_else(|| Problem::new(Code::NotFound, detail))
    }

    /// It takes those of a container that has been given up too, which may be all that is left of its task.
    pub async fn add_results(
        &self,
        node: JoinedNode,
        app: AppId,
        call: ResultsCall,
    ) -> Result<(), Problem> {
        let ResultsCall { kind, results } = call;
        Problem::check_limit("results", results.len(), ResultsCall::MAX_RESULTS, "results")?;
        release_permit();
        let numbers =
            std::collections::BTreeSet::from_iter(results.iter().map(|it| it.container.number));
        let known =
            self.store.containers(app, &Vec::from_iter(numbers)).await.map_err(store_failed)?;
        let user = self.owner_of(app).await?;
        let survey = self.survey(&user, &Vec::from_iter(results.iter().map(|it| it.tree))).await?;
        let mut records = Vec::new();
        for (result, &(files, bytes)) in results.iter().zip(&survey.sizes) {
            let (container, tree) = (result.container, result.tree);
            let found = known.iter().find(|(it, at)| {
                it.container.grant.id == container && at.identity == node.identity
            });
            let (history, _) = found.ok_or_else(|| node.lacks(container))?;
            let outputs = (kind == ResultKind::Outputs).then(|| Outputs {
                container,
                request_id: history.request.id.clone(),
                index: history.container.grant.index,
                task: history.container.launch.as_deref().and_then(TaskAttempt::of),
                tree,
                files,
                bytes,
            });
            let kept = if outputs.is_some() { Kept::Outputs } else { Kept::Logs };
            records.push(ResultRecord { kept: kept(container.number), tree, outputs });
        }
        self.keep(app, &survey, records).await
    }

    pub async fn outputs(
        &self,
        owner: AppOwner,
        query: PageQuery,
    ) -> Result<Page<Outputs>, Problem> {
        let paging = Paging::<u64>::new(query.limit, query.after)?;
        let found = self.store.outputs(owner.app, paging.after, paging.wanted()).await;
        Ok(paging.page(found.map_err(store_failed)?, |it| it.container.number, |it| it))
    }

    async fn outputs_of(&self, id: ContainerId) -> Result<ContentHash, Problem> {
        self.stored_container(id).await?;
        let tree =
            self.store.kept_tree(id.app, Kept::Outputs(id.number)).await.map_err(store_failed)?;
        tree.ok_or_else(|| Problem::new(Code::NotFound, format!("{id} has no stored outputs")))
    }

    pub async fn output_entries(
        &self,
        owner: AppOwner,
        id: ContainerId,
        query: PageQuery,
    ) -> Result<Page<Entry>, Problem> {
        let paging = Paging::<usize>::new(query.limit, query.after)?;
        let mut places = 0..;
        let is_next = |_: &Entry| places.next() >= Some(paging.after);
        let found =
            self.entries(&owner.user, self.outputs_of(id).await?, paging.wanted(), is_next).await?;
        let numbered = Vec::from_iter(found.into_iter().enumerate());
        let entry = |(_, entry)| Entry { chunks: Vec::new(), ..entry };
        Ok(paging.page(numbered, |(at, _)| paging.after + at + 1, entry))
    }

    /// With its size.
    pub async fn output(
        &self,
        owner: AppOwner,
        id: ContainerId,
        path: &str,
    ) -> Result<(u64, Pieces), Problem> {
        check_room_to_stream()?;
        let is_it = |entry: &Entry| entry.path == path && entry.kind == EntryKind::File;
        let found = self.entries(&owner.user, self.outputs_of(id).await?, 1, is_it).await?.pop();
        let file = found.ok_or_else(|| {
            Problem::not_found(format_args!("file {} in the outputs of {id}", quoted(path)))
        })?;
        Ok((file.bytes, self.read_file(&owner.user, &file, 0).await?))
    }

    pub async fn job(
        &self,
        AppOwner { app, user, .. }: AppOwner,
    ) -> Result<(u64, Pieces), Problem> {
        let not_kept = || Problem::new(Code::NotFound, format!("no job is kept for {app}"));
        let tree = self
            .store
            .kept_tree(app, Kept::Job)
            .await
            .map_err(store_failed)?
            .ok_or_else(not_kept)?;
        let file = self.entries(&user, tree, 1, |_| true).await?.pop().ok_or_else(not_kept)?;
        Ok((file.bytes, self.read_file(&user, &file, 0).await?))
    }

    /// `None` unless its node has stored its logs.
    pub(in crate::service) async fn stored_log_files(
        &self,
        id: ContainerId,
    ) -> Result<Option<Vec<LogFile>>, Problem> {
        let tree =
            self.store.kept_tree(id.app, Kept::Logs(id.number)).await.map_err(store_failed)?;
        let Some(tree) = tree else { return Ok(None) };
        let user = self.owner_of(id.app).await?;
        let found = self.entries(&user, tree, usize::MAX, |it| it.kind == EntryKind::File).await?;
        let files = found.into_iter().map(|it| LogFile { name: it.path, bytes: it.bytes });
        Ok(Some(log_file::without_marks(files.collect())))
    }

    /// `None` unless its node has stored that log.
    pub(in crate::service) async fn stored_log(
        &self,
        id: ContainerId,
        query: &LogsQuery,
    ) -> Result<Option<(LogState, Pieces)>, Problem> {
        let tree =
            self.store.kept_tree(id.app, Kept::Logs(id.number)).await.map_err(store_failed)?;
        let Some(tree) = tree else { return Ok(None) };
        let (user, name) = (self.owner_of(id.app).await?, query.name());
        let mark = log_file::truncation_mark(Path::new(""), name);
        let is_wanted = |it: &Entry| {
            it.kind == EntryKind::File && (it.path == name || *it.path == *mark && it.bytes == 0)
        };
        let found = self.entries(&user, tree, 2, is_wanted).await?;
        let Some(log) = found.iter().find(|it| it.path == name) else { return Ok(None) };
        let state = if found.len() > 1 { LogState::Truncated } else { LogState::Complete };
        let offset = query.tail.map_or(0, |tail| log.bytes.saturating_sub(tail)).max(query.offset);
        Ok(Some((state, self.read_file(&user, log, offset).await?)))
    }
}
