//! Reads a `fair-scheduler.xml`.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};
use creel_common::resources::Quota;
use creel_common::text::quoted;
use roxmltree::Node;

use super::acl::Acl;
use super::amounts::{Size, UNALIKE, number, vector, without_zeros};
use super::fair_rules;
use super::plan::{self, Access, Plan, Queue, fraction, quota};
use super::properties::text_in;

/// The settings in one element. Those that are taken leave it, so the rest can be warned of.
#[derive(Default)]
struct Settings<'a> {
    /// `root.a.` or, for the whole file, nothing.
    start: String,
    values: BTreeMap<&'a str, Node<'a, 'a>>,
    queues: Vec<Node<'a, 'a>>,
}

impl<'a> Settings<'a> {
    fn of(element: Node<'a, 'a>, start: String, plan: &mut Plan) -> Self {
        let mut settings = Self { start, ..Self::default() };
        for child in element.children().filter(Node::is_element) {
            match child.tag_name().name() {
                "queue" | "pool" => settings.queues.push(child),
                "user" => {
                    let user = quoted(child.attribute("name").unwrap_or_default());
                    plan.drop(
                        format_args!("maxRunningApps of user {user}"),
                        "Creel has no such limit for one named user",
                    );
                }
                name => drop(settings.values.insert(name, child)),
            }
        }
        settings
    }

    fn name(&self, setting: &str) -> String {
        format!("{}{setting}", self.start)
    }

    fn take<T>(
        &mut self,
        setting: &str,
        parse: impl FnOnce(&str) -> Result<T>,
    ) -> Result<Option<T>> {
        let text = self.values.remove(setting).map(text_in);
        text.map(|text| parse(text.trim()).with_context(|| self.name(setting))).transpose()
    }

    fn size(&mut self, setting: &str, plan: &mut Plan) -> Result<Option<Size>> {
        let Some((size, is_alike)) = self.take(setting, vector)? else { return Ok(None) };
        if !is_alike {
            plan.differs(self.name(setting), UNALIKE);
        }
        Ok(Some(size))
    }

    /// Whether it is `fifo`. `old` is the name that it once had.
    fn policy(&mut self, setting: &str, old: &str, plan: &mut Plan) -> Result<Option<bool>> {
        let lower = |text: &str| Ok(text.to_lowercase());
        let Some(policy) =
            self.take(old, lower)?.into_iter().chain(self.take(setting, lower)?).last()
        else {
            return Ok(None);
        };
        if !["fair", "drf", "fifo"]
            .iter()
            .any(|known| policy.trim_end_matches("policy").ends_with(known))
        {
            plan.differs(
                self.name(setting),
                format_args!("Creel has no {}, so it is fair", quoted(&policy)),
            );
        }
        Ok(Some(policy.contains("fifo")))
    }

    /// -1 is no limit.
    fn master_share(&mut self, setting: &str) -> Result<Option<f64>> {
        self.take(setting, |text| if text.starts_with('-') { Ok(1.0) } else { number(text) })
    }

    fn acl(&mut self, setting: &str, above: Option<&Acl>, plan: &mut Plan) -> Result<Acl> {
        let name = self.name(setting);
        let mut own = None;
        if let Some(element) = self.values.remove(setting) {
            let (text, written) =
                (text_in(element), &element.document().input_text()[element.range()]);
            ensure!(
                !written.contains("<![CDATA[")
                    || written.contains(&format!("><![CDATA[{text}]]><")),
                "{name} mixes CDATA with other text, of which YARN reads only the first piece; write it plainly"
            );
            if text.is_empty() && above.is_none() {
                plan.differs(&name, "it is empty, so it admits nobody");
            }
            own = Some(Acl::parse(&text, &name, plan));
        }
        Ok(match above {
            Some(above) => own.unwrap_or_default().under(above, &name, plan),
            None => own.unwrap_or_else(Acl::everyone),
        })
    }

    fn warn_of_the_rest(&self, plan: &mut Plan) {
        for setting in self.values.keys() {
            let why = match *setting {
                it if it.to_lowercase().contains("fairsharepreemption") => {
                    "Creel preempts only for a guarantee, and never for a fair share"
                }
                it if it.contains("eservation") => "Creel has no reservations ahead of time",
                "maxChildResources" => "Creel makes no queues by itself",
                _ if self.start == "root." => "Creel has no settings for the root",
                _ => "Creel has nothing like it",
            };
            plan.drop(self.name(setting), why);
        }
    }
}

/// What a queue has where it does not say.
#[derive(Clone)]
struct Defaults {
    max_apps: Option<f64>,
    max_apps_per_user: Option<f64>,
    max: Option<Size>,
    master_share: Option<f64>,
    is_fifo: bool,
}

/// What a queue passes down to its children.
#[derive(Clone)]
struct Heritage {
    name: String,
    path: String,
    access: Access,
    /// Its maximum as a fraction of the cluster, where percentages alone give it.
    max: Option<f64>,
    max_container: Option<Size>,
    may_preempt: bool,
    /// It has a guarantee, or a queue above it has.
    is_guaranteed: bool,
}

pub fn read(allocations: Node<'_, '_>) -> Result<Plan> {
    let mut plan = Plan::default();
    let mut file = Settings::of(allocations, String::new(), &mut plan);
    let defaults = Defaults {
        max_apps: file.take("queueMaxAppsDefault", number)?,
        max_apps_per_user: file.take("userMaxAppsDefault", number)?,
        max: file.size("queueMaxResourcesDefault", &mut plan)?,
        master_share: file.master_share("queueMaxAMShareDefault")?,
        is_fifo: file.policy(
            "defaultQueueSchedulingPolicy",
            "defaultQueueSchedulingMode",
            &mut plan,
        )? == Some(true),
    };
    let is_root = |queue: &Node<'_, '_>| {
        queue.attribute("name").is_some_and(|name| name.trim().eq_ignore_ascii_case("root"))
    };
    let mut root = match file.queues[..] {
        [only] if is_root(&only) => Settings::of(only, "root.".to_owned(), &mut plan),
        _ if file.queues.iter().any(is_root) => {
            bail!("it has other queues beside root, which YARN refuses too; put them inside it")
        }
        _ => Settings {
            start: "root.".to_owned(),
            queues: file.queues.clone(),
            ..Settings::default()
        },
    };
    // These mean nothing for the root.
    root.values.retain(|name, _| !["weight", "schedulingPolicy", "schedulingMode"].contains(name));
    if defaults.max_apps.is_some() && root.queues.len() > 1 {
        plan.differs(
            "queueMaxAppsDefault",
            "it binds each queue, but not the whole cluster as it does in YARN",
        );
    }
    if defaults.max_apps_per_user.is_some() {
        plan.differs(
            "userMaxAppsDefault",
            "it binds each queue at the top by itself, and not the whole cluster",
        );
    }
    let by_default = preempts(&mut file, "defaultMinSharePreemptionTimeout", &mut plan)?;
    let heritage = Heritage {
        name: "root".to_owned(),
        path: String::new(),
        access: Access {
            submit: root.acl("aclSubmitApps", None, &mut plan)?,
            admins: root.acl("aclAdministerApps", None, &mut plan)?,
        },
        max: Some(1.0),
        is_guaranteed: false,
        max_container: root.size("maxContainerAllocation", &mut plan)?,
        may_preempt: preempts(&mut root, "minSharePreemptionTimeout", &mut plan)? || by_default,
    };
    for element in &root.queues {
        let name = element.attribute("name").unwrap_or_default().trim();
        read_queue(name, Some(*element), &heritage, &defaults, &mut plan)?;
    }
    let policy = file.values.remove("queuePlacementPolicy");
    if (fair_rules::makes_default_queue(policy) || plan.queues.is_empty())
        && !plan.queues.iter().any(|queue| queue.path == "default")
    {
        plan.differs("queue default", "it is added, in place of what YARN makes when it is needed");
        read_queue("default", None, &heritage, &defaults, &mut plan)?;
    }
    fair_rules::read(policy, &mut plan);
    plan.differs(
        "schedulingPolicy",
        "YARN's `fair` counts only memory, and Creel counts every resource, as `drf` does",
    );
    root.warn_of_the_rest(&mut plan);
    file.warn_of_the_rest(&mut plan);
    Ok(plan)
}

/// Without this timeout, YARN never preempts for a minimum.
fn preempts(settings: &mut Settings<'_>, setting: &str, plan: &mut Plan) -> Result<bool> {
    let is_set = settings.take(setting, number)?.is_some();
    if is_set {
        plan.differs(
            settings.name(setting),
            "Creel gives notice at once, and only for minResources; see scheduler.preemption_grace",
        );
    }
    Ok(is_set)
}

fn read_queue(
    name: &str,
    element: Option<Node<'_, '_>>,
    parent: &Heritage,
    defaults: &Defaults,
    plan: &mut Plan,
) -> Result<()> {
    ensure!(
        !name.is_empty() && !name.contains('.'),
        "a queue in {} is named {}, which YARN refuses too",
        parent.name,
        quoted(name)
    );
    let mut it = Heritage {
        name: format!("{}.{name}", parent.name),
        path: plan.child_path(&parent.path, name)?,
        ..parent.clone()
    };
    let start = format!("{}.", it.name);
    let mut own =
        element.map_or_else(Settings::default, |element| Settings::of(element, start, plan));
    let (mut queue, is_top) =
        (Queue::new(it.path.clone(), own.queues.is_empty()), parent.path.is_empty());
    let is_parent = element.and_then(|it| it.attribute("type")) == Some("parent")
        || own.values.contains_key("reservation");
    if is_parent && queue.is_leaf {
        plan.differs(
            format_args!("queue {}", it.path),
            "Creel makes no queues by itself, so this one takes its children's applications",
        );
        queue.set("user_weights", toml::Table::new());
    }
    it.access.submit = own.acl("aclSubmitApps", Some(&parent.access.submit), plan)?;
    it.access.admins = own.acl("aclAdministerApps", Some(&parent.access.admins), plan)?;
    let above = (!is_top).then_some(&parent.access);
    queue.set_access(&it.access, above);
    plan.remark_on_access(&it.path, &it.access, above, queue.is_leaf);
    it.max = read_share(&mut queue, &mut own, parent.max, defaults, plan)?;
    it.is_guaranteed |= queue.share.guaranteed.is_some();
    it.max_container = own.size("maxContainerAllocation", plan)?.or(it.max_container);
    it.may_preempt |= preempts(&mut own, "minSharePreemptionTimeout", plan)?;
    read_limits(&mut queue, &mut own, &it, defaults, plan)?;
    if let Some(most) = defaults.max_apps_per_user.filter(|_| is_top) {
        queue.limit_running("max_running_apps_per_user", most as u64, plan);
    }
    own.warn_of_the_rest(plan);
    plan.queues.push(queue);
    own.queues.iter().try_for_each(|child| {
        read_queue(
            child.attribute("name").unwrap_or_default().trim(),
            Some(*child),
            &it,
            defaults,
            plan,
        )
    })
}

/// `above` is the parent's maximum as a fraction of the cluster. Returns the queue's own.
fn read_share(
    queue: &mut Queue,
    own: &mut Settings<'_>,
    above: Option<f64>,
    defaults: &Defaults,
    plan: &mut Plan,
) -> Result<Option<f64>> {
    queue.share.weight = own.take("weight", number)?;
    match own.size("minResources", plan)? {
        Some(Size::Amounts(least)) => {
            queue.share.guaranteed = without_zeros(&least).map(Quota::Amounts)
        }
        Some(_) => plan.drop(own.name("minResources"), "it must be amounts, in YARN too"),
        None => {}
    }
    let max = match own.size("maxResources", plan)?.or(defaults.max.clone()) {
        // YARN's is of the cluster, and Creel's of the parent's maximum.
        Some(Size::Fraction(part)) => {
            if above.is_none() {
                plan.differs(
                    own.name("maxResources"),
                    "it is now a percentage of the parent's maximum, and not of the cluster",
                );
            }
            queue.share.max =
                (part < above.unwrap_or(1.0)).then(|| fraction(part / above.unwrap_or(1.0)));
            above.map(|above| above.min(part))
        }
        Some(Size::Amounts(most)) => {
            let least = queue.share.guaranteed.as_ref().and_then(Quota::amounts);
            let raised =
                most.map(|it, most| most.max(least.and_then(|least| least.get(it)).unwrap_or(0)));
            if raised != most {
                plan.differs(own.name("maxResources"), "it is raised to minResources, as in YARN");
            }
            if raised.iter().any(|(_, most)| most == 0) {
                plan.differs(
                    own.name("maxResources"),
                    "with an amount of 0, nothing that needs that can start",
                );
            }
            queue.share.max = Some(Quota::Amounts(raised));
            None
        }
        Some(Size::Weight(_)) => bail!("{} cannot be a weight", own.name("maxResources")),
        None => above,
    };
    Ok(max)
}

fn read_limits(
    queue: &mut Queue,
    own: &mut Settings<'_>,
    it: &Heritage,
    defaults: &Defaults,
    plan: &mut Plan,
) -> Result<()> {
    if let Some(most) = own.take("maxRunningApps", number)?.or(defaults.max_apps) {
        queue.limit_running("max_running_apps", most as u64, plan);
    }
    if own.take("allowPreemptionFrom", |text| Ok(text.eq_ignore_ascii_case("true")))? == Some(false)
    {
        queue.set("preemptible", false);
    }
    let is_fifo =
        own.policy("schedulingPolicy", "schedulingMode", plan)?.unwrap_or(defaults.is_fifo);
    if !queue.is_leaf {
        return Ok(());
    }
    if is_fifo {
        queue.set("order", "fifo");
    }
    if !it.may_preempt && it.is_guaranteed {
        queue.set("preempt", false);
    }
    if let Some(part) = own.master_share("maxAMShare")?.or(defaults.master_share) {
        plan.differs(
            "maxAMShare",
            "it is now a share of the queue's maximum, and not of its fair share",
        );
        queue.set("max_am_share", quota(&fraction(part)));
    }
    match &it.max_container {
        Some(Size::Amounts(most)) => queue.set("max_container", plan::amounts(most)),
        Some(_) => plan.drop(own.name("maxContainerAllocation"), "it must be amounts"),
        None => {}
    }
    Ok(())
}
